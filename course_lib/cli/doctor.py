"""`workbook doctor`: what this installation can do."""

import platform
from importlib.metadata import version

import huggingface_hub
import torch

import course_lib
from course_lib.classroom.profiles import LAPTOP_MODELS
from course_lib.core.devices import best_device, has_native_bf16
from course_lib.core.errors import first_line
from course_lib.runtime.storage import cache_folder

PACKAGES = (
    *("torch", "transformers", "accelerate", "peft", "datasets"),
    *("papermill", "jupytext", "jupyterlab", "ipywidgets"),
)


def describe_machine() -> None:
    device = best_device()
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    facts = {
        "course_lib": course_lib.__version__,
        "python": platform.python_version(),
        "system": platform.platform(),
        **{package: version(package) for package in PACKAGES},
        "device": ", ".join([device.type, *gpus]),
        "CPU threads": torch.get_num_threads(),
        "native bf16": "yes" if has_native_bf16(device) else "no: lessons compute in fp32",
    }
    for name, fact in facts.items():
        print(f"{name:<14}{fact}")


def check_models() -> int:
    """Returns 1 if a lesson's model is neither on disk nor reachable."""
    print(f"{'data cache':<14}{cache_folder()}")
    states = {name: model_state(name) for name in LAPTOP_MODELS}
    for name, state in states.items():
        print(f"{name}: {state}")
    return int(any(state.startswith("unreachable") for state in states.values()))


def model_state(name: str) -> str:
    if isinstance(huggingface_hub.try_to_load_from_cache(name, "model.safetensors"), str):
        return "downloaded"
    try:
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name, "model.safetensors"), timeout=10)
    except Exception as error:  # the Hub client and its HTTP library each raise their own kinds
        return f"unreachable ({first_line(error)}). Check the connection and any HF_ variables."
    return "reachable"
