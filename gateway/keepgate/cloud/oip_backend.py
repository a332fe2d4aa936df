"""The `oip` cloud: Triton, KServe, MLServer or another keepgate."""

import asyncio

import msgspec
from pydantic import ValidationError

from keepgate.cloud.endpoint import Endpoint, parse_json
from keepgate.cloud.oip_input import InputConverter, in_cloud_terms
from keepgate.cloud.oip_output import AnswerReader
from keepgate.cloud.oip_settings import OipInput, OipSettings
from keepgate.cloud.protocol import CloudAnswer, CloudFailure, CloudRequest
from keepgate.core.errors import ConfigError, RequestError
from keepgate.core.oip.messages import (
    JSON_LENGTH_HEADER,
    InferRequest,
    InferResponse,
    RequestedOutput,
)
from keepgate.core.oip.tensors import read_tensors, split_body, write_tensor
from keepgate.kinds.base import AnswerKind
from keepgate_models import InputError, ModelError
from keepgate_models.files import ModelFiles
from keepgate_models.inputs.framing import Placement

# A smaller input is converted in less time than handing it to a thread takes.
_LARGEST_INLINE = 64 * 1024


class OipBackend:
    def __init__(self, endpoint: Endpoint, settings: OipSettings, kind: AnswerKind) -> None:
        if "/models/" not in endpoint.url.path:
            raise ConfigError("cloud.url must name the model, as http://host:8000/v2/models/NAME")
        self._endpoint, self._settings = endpoint, settings
        self._metadata_url = str(endpoint.url).removesuffix("/infer")
        self._fetching = asyncio.Lock()
        self._inputs_known = bool(settings.inputs)
        try:
            self._answers = AnswerReader(settings, kind)
            self._converter = InputConverter(settings.inputs, settings) if settings.inputs else None
            if settings.text:
                ModelFiles().read(settings.text.tokenizer, "edge.text.tokenizer")
        except ModelError as error:
            raise ConfigError(in_cloud_terms(error)) from None

    async def ask(self, request: CloudRequest) -> CloudAnswer:
        try:
            converter = await self._get_converter(request)
            if (
                self._settings.image
                or self._settings.text
                or len(request.input_json) > _LARGEST_INLINE
            ):
                body, headers, placement = await asyncio.to_thread(self._body, converter, request)
            else:
                body, headers, placement = self._body(converter, request)
            response = await self._endpoint.send("POST", self._endpoint.url, request, body, headers)
        except CloudFailure as failure:
            if failure.reason in ("cloud_rejected", "cloud_wrong_url"):
                # The server may have loaded another model since it was asked.
                self._inputs_known = bool(self._settings.inputs)
            raise
        try:
            head, binary = split_body(response.content, response.headers.get(JSON_LENGTH_HEADER))
            outputs = read_tensors(_outputs(head).outputs, binary)
        except RequestError as error:
            raise CloudFailure("cloud_bad_reply", f"in the reply, {error}") from None
        if len(response.content) > _LARGEST_INLINE:
            return await asyncio.to_thread(self._answers.read, outputs, placement)
        return self._answers.read(outputs, placement)

    async def _get_converter(self, request: CloudRequest) -> InputConverter:
        async with self._fetching:
            if self._converter is None or not self._inputs_known:
                inputs = await self._fetch_inputs(request)
                if self._converter is None or self._converter.inputs != inputs:
                    try:
                        self._converter = await asyncio.to_thread(
                            InputConverter, inputs, self._settings
                        )
                    except ModelError as error:
                        raise CloudFailure("cloud_bad_reply", in_cloud_terms(error)) from None
                self._inputs_known = True
            return self._converter

    async def _fetch_inputs(self, request: CloudRequest) -> list[OipInput]:
        try:
            response = await self._endpoint.send("GET", self._metadata_url, request)
        except CloudFailure as failure:
            if failure.reason == "cloud_wrong_url":
                return []
            raise
        try:
            return [
                OipInput(name=tensor["name"], datatype=tensor["datatype"], shape=tensor["shape"])
                for tensor in parse_json(response.content).get("inputs") or ()
            ]
        except (AttributeError, KeyError, TypeError, ValidationError):
            raise CloudFailure(
                "cloud_bad_reply", "the model's metadata is unusable; set cloud.oip.inputs"
            ) from None

    def _body(
        self, converter: InputConverter, request: CloudRequest
    ) -> tuple[bytes, dict[str, str], Placement | None]:
        settings = self._settings
        try:
            arrays, placement = converter.tensors(msgspec.json.decode(request.input_json))
        except InputError as error:
            raise CloudFailure("cloud_rejected", in_cloud_terms(error)) from None
        binary: list[bytes] | None = [] if settings.binary else None
        parameters = settings.parameters | ({"binary_data_output": True} if settings.binary else {})
        head = msgspec.json.encode(
            InferRequest(
                [write_tensor(name, array, binary) for name, array in arrays.items()],
                request.id,
                parameters or None,
                [RequestedOutput(settings.output)] if settings.output else None,
            )
        )
        if binary is None:
            return head, {}, placement
        headers = {"content-type": "application/octet-stream", JSON_LENGTH_HEADER: str(len(head))}
        return b"".join([head, *binary]), headers, placement


def _outputs(head: bytes) -> InferResponse:
    try:
        return msgspec.json.decode(head, type=InferResponse)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        # This names an empty body, or one that is not JSON, for what it is.
        parse_json(head)
        raise CloudFailure("cloud_bad_reply", f"{error}; check cloud.kind") from None
