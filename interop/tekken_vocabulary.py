"""Makes the vocabulary file for Mistral's tekken that llama.cpp does not ship.

As for those that it ships, the file is made by its converter's code, and the expected ids by the
original tokenizer. Usage: tekken_vocabulary.py TEXTS.inp OUT.gguf
"""

import shutil
import sys
import tempfile
from pathlib import Path

import gguf
import mistral_common
from gguf.vocab import MistralVocab

texts, out = Path(sys.argv[1]).read_bytes(), sys.argv[2]
with tempfile.TemporaryDirectory() as folder:
    original = Path(mistral_common.__file__).parent / "data" / "tekken_240911.json"
    shutil.copy(original, Path(folder, "tekken.json"))
    vocab = MistralVocab(Path(folder))

Path(f"{out}.inp").write_bytes(texts)
with open(f"{out}.out", "w") as expected:
    for text in texts.decode().split("\n__ggml_vocab_test__\n")[:-1]:
        print(*vocab.tokenizer.encode(text, bos=False, eos=False), file=expected)

tokens, _, types = zip(*vocab.all_tokens(), strict=True)
writer = gguf.GGUFWriter(out, "llama")
writer.add_tokenizer_model(vocab.gguf_tokenizer_model)
writer.add_tokenizer_pre("tekken")
writer.add_token_list(tokens)
writer.add_token_types(types)
writer.add_token_merges(vocab.extract_vocab_merges_from_model())
writer.add_bos_token_id(vocab.bos_id)
writer.add_eos_token_id(vocab.eos_id)
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.close()
