"""The `json` cloud: post {"input": ...}, read {"prediction": ...}. Another keepgate is one."""

import msgspec

from keepgate.cloud.endpoint import Endpoint
from keepgate.cloud.protocol import CloudAnswer, CloudFailure, CloudRequest


class JsonBackend:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

    async def ask(self, request: CloudRequest) -> CloudAnswer:
        # The input goes on as the bytes it came in, never parsed again.
        parts = [b'{"input":', request.input_json]
        if request.messages is not None:
            parts += [b',"messages":', msgspec.json.encode(request.messages)]
        if request.tools is not None:
            parts += [b',"tools":', msgspec.json.encode(request.tools)]
        reply = await self._endpoint.post_json(b"".join([*parts, b"}"]), request)
        if not isinstance(reply, dict) or "prediction" not in reply:
            raise CloudFailure("cloud_bad_reply", 'the reply has no "prediction"; check cloud.kind')
        return CloudAnswer(reply["prediction"], reply.get("confidence"))
