"""Continues some tokens with onnxruntime-genai, whose attention runs on rapt.

FOLDER is what `python -m onnxruntime_genai.models.builder -e cpu` writes.
"""

import argparse

import onnxruntime_genai as genai

import rapt.ort


def load(folder: str, with_rapt: bool) -> genai.Model:
    config = genai.Config(folder)
    if with_rapt:
        genai.register_execution_provider_library("rapt", rapt.ort.library_path())
        config.append_provider(rapt.ort.PROVIDER)
        config.set_provider_option(rapt.ort.PROVIDER, "log_kernels", "1")
        # It hides warnings, and so rapt's lines, unless told otherwise.
        config.overlay('{"model": {"decoder": {"session_options": {"log_severity_level": 2}}}}')
    return genai.Model(config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", metavar="FOLDER")
    parser.add_argument("tokens", type=int, nargs="+")
    parser.add_argument("--without-rapt", action="store_true")
    arguments = parser.parse_args()

    model = load(arguments.folder, not arguments.without_rapt)
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(max_length=len(arguments.tokens) + 20, do_sample=False)
    generator = genai.Generator(model, parameters)
    generator.append_tokens(arguments.tokens)
    while not generator.is_done():
        generator.generate_next_token()
    print(*generator.get_sequence(0))


if __name__ == "__main__":
    main()
