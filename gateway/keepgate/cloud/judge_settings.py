"""The config's `judge.llm` section."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, ConfigDict, Field, JsonValue, field_validator, model_validator

from keepgate.cloud.openai_settings import OpenAISettings, leave_own_fields
from keepgate.cloud.settings import CloudSettings, check_url, check_variable_name
from keepgate.core.fields import PositiveDuration, Section


class ModelJudgeSettings(Section):
    """The language model that compares two texts. Its calls count against the cloud's budgets."""

    model_config = ConfigDict(hide_input_in_errors=True)

    model: Annotated[str, Field(min_length=1)] | None = None
    """The model's name. Default: `cloud.openai.model`."""
    url: Annotated[str, AfterValidator(check_url)] | None = Field(default=None, repr=False)
    """A chat-completions server of its own. Default: the cloud, with the cloud's key."""
    api_key_env: Annotated[str, AfterValidator(check_variable_name)] | None = None
    """The environment variable that holds the key for `url`."""
    prompt: str = ""
    """More instructions, such as which differences matter."""
    options: dict[str, JsonValue] = {}
    """More fields for every request, such as `temperature`."""
    deadline: PositiveDuration = 30.0
    """The most time for one comparison."""

    @field_validator("options")
    @classmethod
    def _leave_own_fields(cls, options: dict[str, Any]) -> dict[str, Any]:
        return leave_own_fields(options)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.url and not self.model:
            raise ValueError("url needs a model; add `model: NAME`")
        if self.api_key_env and not self.url:
            raise ValueError("api_key_env is for a judge with its own url; add url, or remove it")
        return self

    def address(self, cloud: CloudSettings) -> CloudSettings:
        """The judge is reached as a cloud is."""
        model = self.model or (cloud.openai.model if cloud.openai else "")
        asking = OpenAISettings(model=model, prompt=self.prompt, options=self.options)
        if self.url is not None:
            cloud = CloudSettings(url=self.url, api_key_env=self.api_key_env)
        own = {"kind": "openai", "openai": asking, "deadline": self.deadline}
        return cloud.model_copy(update=own)
