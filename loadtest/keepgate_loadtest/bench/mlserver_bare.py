"""A real model under MLServer, with the bare loop's code. It runs in MLServer's own environment."""

from typing import Any

from bare import Bare  # type: ignore[import-not-found]
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class OnnxRuntime(MLModel):  # type: ignore[misc]
    async def load(self) -> bool:
        self._model = Bare(self.settings.parameters.uri, **self.settings.parameters.extra)
        return True

    async def predict(self, payload: Any) -> Any:
        best = self._model.scores(payload.inputs[0].data[0]).argmax(axis=1)
        outputs = [NumpyCodec.encode_output("prediction", best)]
        return InferenceResponse(model_name=self.name, outputs=outputs)
