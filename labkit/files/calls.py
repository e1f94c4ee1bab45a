"""How cases and captures store an operator call."""

from typing import Any

from pydantic import BaseModel, Field, NonNegativeInt, model_validator


class Argument(BaseModel):
    """A tensor, a list of them, a torch dtype, or any other value."""

    tensor: str | None = None  # its file or key
    dtype: str | None = None
    shape: list[NonNegativeInt] = []  # as stored
    permute: list[int] = []
    acl_format: int | None = None
    items: list["StoredTensor"] | None = Field(None, validation_alias="list")
    value: Any = None

    @model_validator(mode="after")
    def _is_whole(self) -> "Argument":
        given = self.model_fields_set
        if self.tensor is None:
            if self.dtype is None and self.items is None and "value" not in given:
                raise ValueError("it needs tensor, list, dtype or value")
        elif self.dtype is None or "shape" not in given:
            raise ValueError("a tensor needs its dtype and shape")
        elif sorted(self.permute) != list(range(len(self.shape))):
            raise ValueError(f"permute must name each of the {len(self.shape)} axes once")
        return self


class StoredTensor(Argument):
    tensor: str
    dtype: str


class StoredCall(BaseModel):
    operator: str
    arguments: dict[str, Argument]
