"""Runs llama.cpp's converter on models with random weights, whose files then have no vocabulary.

The converter takes only tokenizers that it knows by their hash. Nothing else of it is changed.
Usage: llama_convert.py SOURCE 'ARGUMENTS'..., with the converter's arguments for each file.
"""

import runpy
import shlex
import sys


def no_vocabulary(model) -> None:
    model.gguf_writer.add_tokenizer_model("none")
    model.gguf_writer.add_vocab_size(model.hparams["vocab_size"])


def main(source: str, *commands: str) -> None:
    sys.path[:0] = [source, f"{source}/gguf-py"]
    import conversion

    find = conversion.get_model_class

    def get_model_class(*arguments, **options):
        found = find(*arguments, **options)
        found.set_vocab = no_vocabulary
        # Its flags are kept in the class, and would last into the next file.
        found.no_mtp = False
        return found

    conversion.get_model_class = get_model_class
    for command in commands:
        sys.argv[1:] = shlex.split(command)
        runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
