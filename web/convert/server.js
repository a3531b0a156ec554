// The server requests of a conversion.
import { api } from "../../../scripts/api.js";

async function fetchJson(route) {
  const response = await api.fetchApi(route);
  if (!response.ok)
    throw new Error(`GET /api${route} returned ${response.status}. Restart ComfyUI, and reload the page.`);
  return response.json();
}

export const fetchObjectInfo = () => fetchJson("/object_info");

/** Returns a map from each of `names` to the result of `describe_file` in loading/detection/file_descriptions.py. */
export async function fetchFileDescriptions(names) {
  const fetchEntry = async (name) => [
    name,
    await fetchJson(`/plumbline/file_description?${new URLSearchParams({ name })}`),
  ];
  return new Map(await Promise.all(names.map(fetchEntry)));
}
