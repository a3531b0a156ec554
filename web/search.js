// Ranks Plumbline nodes near the top of the node search.
//
// The search breaks ties with a fixed table of node usage frequencies. Plumbline nodes are not in it, so they would
// rank below rarely used built-in samplers. Only ComfyUI 0.30's front end calls this hook. Front end 1.62 has none, so
// the manual tells users to start a query with "plumbline".
import { app } from "../../scripts/app.js";
import { isPlumblineType } from "./utils.js";

const USAGE_FREQUENCY = 20; // in that table, LoraLoader has 71 and SamplerLMS 7
const [PREFIX_MATCH, WORD_MATCH] = [1, 2]; // match ranks of the front end's search

function postProcessSearchScores([matchRank, ...otherScores]) {
  return [matchRank === WORD_MATCH ? PREFIX_MATCH : matchRank, -USAGE_FREQUENCY, ...otherScores];
}

app.registerExtension({
  name: "Plumbline.search",
  beforeRegisterVueAppNodeDefs(definitions) {
    for (const definition of definitions.filter(({ name }) => isPlumblineType(name))) {
      definition.postProcessSearchScores = postProcessSearchScores;
    }
  },
});
