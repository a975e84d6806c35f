"""An AM in plain Python: runs three executors, and succeeds if they do."""

import json
import os
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

RM_URL = os.environ["HEDDLE_URL"].split(",")[0]
EXECUTOR_COUNT = 3
token = os.environ["HEDDLE_AMRM_TOKEN"]


def post_json(server: str, path: str, body: dict[str, Any]) -> Any:
    request = Request(f"{server}/api/v1/{path}", json.dumps(body).encode(), {"Authorization": f"Bearer {token}"})
    with build_opener(ProxyHandler({})).open(request) as http_response:
        return json.load(http_response)


post_json(RM_URL, "am/register", {})
ask = {"id": 1, "count": EXECUTOR_COUNT, "resources": {"cpus": 0.5, "memory": "64MiB"}}
loss_kinds: list[str] = []
seq = ack = 0
while len(loss_kinds) < EXECUTOR_COUNT:
    seq += 1
    response = post_json(RM_URL, "am/allocate", {"seq": seq, "ack": ack, "asks": [ask], "wait": "10s"})
    ack, token = response["cursor"], response.get("amrm_token", token)
    for grant in response["granted"]:
        post_json(grant["node"]["url"], "containers", {"token": grant["token"], "command": ["echo", "hello"]})
    for ended in response["ended"]:
        print(ended["id"], "ended as", ended["loss_reason"]["kind"])
        loss_kinds.append(ended["loss_reason"]["kind"])

post_json(RM_URL, "am/finish", {"state": "succeeded" if set(loss_kinds) == {"succeeded"} else "failed"})
