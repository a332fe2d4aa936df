"""A device's side of rollouts: it fetches a bundle, and verifies it with its own key."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from keepgate.cascade.background import cancel
from keepgate.cascade.setup import Setup
from keepgate.config.hub import HubSettings
from keepgate.core.errors import KeepgateError, RequestError
from keepgate.fleet.device.client import HubError
from keepgate.fleet.protocol import BundleInstruction, BundleStatus
from keepgate.releases.bundle import Manifest, ManifestFile, SignedManifest
from keepgate.releases.controller import ReleaseController
from keepgate.releases.signing import key_name

if TYPE_CHECKING:
    import httpx

log = logging.getLogger(__name__)

BUNDLES_PATH = "/v1/bundles"
_PART_SECONDS = 300.0


@dataclass(slots=True)
class _CascadeState:
    bundle: str = ""
    """The bundle that `task` installs or takes back."""
    refused: str = ""
    problem: str = ""
    parts: dict[tuple[str, int], bytes] = field(default_factory=dict)
    """Fetched so far, so that a broken download resumes where it stopped."""
    task: asyncio.Task[None] | None = None


class BundleInstaller:
    """Works in background tasks, so that a large model never holds up the reports."""

    def __init__(
        self,
        controller_of: Callable[[str], ReleaseController | None],
        call: Callable[[str, str], Awaitable["httpx.Response"]],
    ) -> None:
        """A gateway with no config file has no controllers, and takes no bundles."""
        self._controller_of, self._call = controller_of, call
        self._states: dict[str, _CascadeState] = {}

    def status(self, setup: Setup, settings: HubSettings) -> BundleStatus | None:
        """For the device's profile. Blocks."""
        controller = self._controller_of(setup.config.name)
        if settings.rollout_key is None or controller is None:
            return None
        state = self._states.setdefault(setup.config.name, _CascadeState())
        # Read the task before the controller, so that a switch that ends meanwhile is not missed.
        busy = {state.bundle} if state.task and not state.task.done() else set()
        in_force, others, edit = controller.bundle_state()
        others = sorted((busy | {*others}) - {in_force})
        key = key_name(settings.rollout_key)
        return BundleStatus(key, in_force, state.refused, state.problem, others, edit[:300])

    def start(
        self,
        instructions: Mapping[str, BundleInstruction],
        setups: Sequence[Setup],
        settings: HubSettings,
    ) -> None:
        """Begin on each cascade's instruction, unless an earlier one is still being carried out."""
        if settings.rollout_key is None:
            return
        for setup in setups:
            name = setup.config.name
            state, instruction = self._states.get(name), instructions.get(name)
            controller = self._controller_of(name)
            if state and instruction and controller and (state.task is None or state.task.done()):
                work = self._carry_out(instruction, controller, state, settings)
                state.bundle, state.task = instruction.bundle, asyncio.create_task(work)

    async def _carry_out(
        self,
        instruction: BundleInstruction,
        controller: ReleaseController,
        state: _CascadeState,
        settings: HubSettings,
    ) -> None:
        folder = f"{BUNDLES_PATH}/{settings.device}"
        try:
            if instruction.take_back:
                await controller.take_back(instruction.bundle)
            else:
                await controller.install(
                    instruction.bundle,
                    instruction.offer,
                    partial(self._fetch_manifest, folder, instruction.bundle, settings),
                    partial(self._fetch, folder, state),
                )
        except (HubError, TimeoutError) as error:
            log.info("bundle %s is not fetched yet: %s", instruction.bundle, error)
            return
        except Exception as error:
            if state.problem != (problem := str(error)[:300]):
                verb = "taken back" if instruction.take_back else "used"
                unexpected = not isinstance(error, KeepgateError)
                log.error(
                    "bundle %s cannot be %s: %s",
                    instruction.bundle,
                    verb,
                    error,
                    exc_info=unexpected,
                )
            # An edit is reported as such, and the offer is good again once it is undone.
            if not (await asyncio.to_thread(controller.bundle_state)).edit:
                state.refused, state.problem = instruction.offer, problem
        state.parts.clear()

    async def _fetch_manifest(self, folder: str, bundle: str, settings: HubSettings) -> Manifest:
        assert settings.rollout_key is not None
        try:
            content = await self._get(f"{folder}/{bundle}")
            signed = msgspec.msgpack.decode(content, type=SignedManifest)
        except msgspec.DecodeError:
            raise HubError("the reply is not a bundle") from None
        if signed.name != bundle:
            raise RequestError("the hub sent another bundle than it offered")
        return await asyncio.to_thread(signed.open, settings.rollout_key)

    async def _fetch(self, folder: str, state: _CascadeState, file: ManifestFile) -> bytes:
        for part in file.parts:
            if (file.digest, part) not in state.parts:
                state.parts[file.digest, part] = await self._get(f"{folder}/{file.digest}/{part}")
        return b"".join(state.parts[file.digest, part] for part in file.parts)

    async def _get(self, path: str) -> bytes:
        async with asyncio.timeout(_PART_SECONDS):
            return (await self._call("GET", path)).content

    async def idle(self) -> None:
        """Wait until every instruction has been carried out."""
        await asyncio.gather(*(state.task for state in self._states.values() if state.task))

    async def aclose(self) -> None:
        for state in self._states.values():
            if state.task is not None:
                await cancel(state.task)
