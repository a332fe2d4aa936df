"""MLServer's side of the comparison. It runs in MLServer's own environment."""

import os
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class OnnxRuntime(MLModel):  # type: ignore[misc]
    async def load(self) -> bool:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(self.settings.parameters.uri, options)
        self._output = self._session.get_outputs()[0].name
        return True

    async def predict(self, payload: Any) -> Any:
        feed = {tensor.name: NumpyCodec.decode_input(tensor) for tensor in payload.inputs}
        (scores,) = self._session.run([self._output], feed)
        outputs = [NumpyCodec.encode_output(self._output, scores)]
        return InferenceResponse(model_name=self.name, outputs=outputs)
