"""Multi-device sampling: one worker process per device, and a proxy MODEL that calls the workers once per step."""
