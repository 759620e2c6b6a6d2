"""The files of a model in the format of `transformers`, in a folder or on the Hugging Face Hub."""

from pathlib import Path
from typing import Annotated, TypeVar

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
from pydantic import BaseModel, Field, ValidationError
from safetensors import SafetensorError, safe_open

from sut.conversion.llama_weights import Arrays
from sut.errors import UserError, first_line, quote
from sut.system.files import local_path
from sut.system.text import read_text

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
_FLOATS = ("F64", "F32", "F16", "BF16")

Parsed = TypeVar("Parsed", bound=BaseModel)


class _Index(BaseModel):
    weight_map: dict[str, Annotated[str, Field(pattern=r"^[^/\\]+\.safetensors$")]]


class Checkpoint:
    """From the Hub, only the small files come at first. A folder comes before a name there."""

    def __init__(self, name: str) -> None:
        self.name, self.folder = name, local_path(name)
        if self.folder.is_file():
            raise UserError(f"{quote(name)} is a file. Give the folder that has its {CONFIG}.")
        self._is_on_hub = not self.folder.is_dir()
        self._download([CONFIG, INDEX, TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS])

    def has(self, file: str) -> bool:
        return (self.folder / file).is_file()

    def require(self, file: str, advice: str) -> Path:
        if not self.has(file):
            raise UserError(f"{quote(self.name)} has no {file}. {advice}.")
        return self.folder / file

    def parse(self, file: str, kind: type[Parsed]) -> Parsed:
        path = self.require(file, "Give a model that `transformers` saved")
        try:
            return kind.model_validate_json(read_text(path))
        except ValidationError as error:
            fault = error.errors()[0]
            key = ".".join(map(str, fault["loc"]))
            if fault["type"] == "value_error":
                message = str(fault["ctx"]["error"])
            elif key and fault["type"] != "missing":
                message = f"{key} cannot be {quote(str(fault['input']))}. {fault['msg']}"
            else:
                message = f"{f'{key} is missing' if key else fault['msg']}. Restore the file"
            raise UserError(f"{self.name}/{file}: {message}.") from error

    def read_tensors(self) -> Arrays:
        files = [WEIGHTS]
        if self.has(INDEX) and not self.has(WEIGHTS):
            files = sorted(set(self.parse(INDEX, _Index).weight_map.values()))
        self._download(files)
        advice = (
            "Pickles, such as pytorch_model.bin, can run code and are never read. "
            "Save the model as safetensors"
        )
        paths = [self.require(x, advice if x == WEIGHTS else "Copy it again") for x in files]
        return {name: x for path in paths for name, x in _read_safetensors(path).items()}

    def _download(self, files: list[str]) -> None:
        if not self._is_on_hub:
            return
        try:
            self.folder = Path(snapshot_download(self.name, allow_patterns=files))
        except GatedRepoError as error:
            raise UserError(
                f"{quote(self.name)} is gated. Accept its terms on the Hugging Face Hub, and run "
                "`hf auth login`."
            ) from error
        except (HFValidationError, RepositoryNotFoundError) as error:
            raise UserError(
                f"{quote(self.name)} is neither a folder nor a model on the Hugging Face Hub. "
                "Give a folder with a config.json, or a name such as HuggingFaceTB/SmolLM2-135M."
            ) from error
        except OSError as error:
            raise UserError(
                f"{quote(self.name)} is no folder, and cannot be fetched from the Hugging Face Hub "
                f"({first_line(error)}). Check the name and the connection, or give a folder."
            ) from error


def _read_safetensors(path: Path) -> Arrays:
    """NumPy knows bfloat16 because JAX has been imported."""
    try:
        with safe_open(path, "numpy") as file:
            for name in (names := file.keys()):
                if (kind := file.get_slice(name).get_dtype()) not in _FLOATS:
                    raise UserError(
                        f"{path}: {quote(name)} has the type {kind}. "
                        "Choose the model's unquantised weights."
                    )
            return {name: file.get_tensor(name) for name in names}
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"cannot read {path} ({first_line(error)}). Copy it again, with Git LFS if it came "
            "from a repository."
        ) from error
