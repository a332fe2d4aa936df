import json

from keepgate import CloudAnswer, CloudFailure, CloudRequest


class Rules:
    def __init__(self, otherwise: str) -> None:
        self.otherwise = otherwise

    async def ask(self, request: CloudRequest) -> CloudAnswer:
        text = json.loads(request.input_json)
        if not isinstance(text, str):
            raise CloudFailure("cloud_rejected", "the input is not text")
        return CloudAnswer("billing" if "refund" in text else self.otherwise)
