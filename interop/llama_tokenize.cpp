// Usage: llama_tokenize FILE PRE_TOKENIZER SPACE_PREFIX, with texts on stdin that each end in NUL.
// Prints the ids that end generation, and then a line of ids for each text.
#include <cstring>
#include <iostream>
#include <string>
#include <vector>

#include "llama.h"

int main(int argc, char** argv) {
    if (argc != 4) return 2;
    llama_model_kv_override keys[3] = {};
    keys[0].tag = LLAMA_KV_OVERRIDE_TYPE_STR;
    std::strcpy(keys[0].key, "tokenizer.ggml.pre");
    std::strncpy(keys[0].val_str, argv[2], sizeof keys[0].val_str - 1);
    keys[1].tag = LLAMA_KV_OVERRIDE_TYPE_BOOL;
    std::strcpy(keys[1].key, "tokenizer.ggml.add_space_prefix");
    keys[1].val_bool = argv[3][0] == '1';

    llama_model_params params = llama_model_default_params();
    params.vocab_only = true;
    params.kv_overrides = keys;
    llama_model* model = llama_model_load_from_file(argv[1], params);
    if (!model) return 1;
    const llama_vocab* vocab = llama_model_get_vocab(model);

    for (llama_token id = 0; id < llama_vocab_n_tokens(vocab); id++)
        if (llama_vocab_is_eog(vocab, id)) std::cout << id << ' ';
    std::cout << '\n';
    for (std::string text; std::getline(std::cin, text, '\0');) {
        std::vector<llama_token> ids(4 * text.size() + 8);
        int count = llama_tokenize(vocab, text.data(), text.size(), ids.data(), ids.size(), true, true);
        for (int i = 0; i < count; i++) std::cout << ids[i] << ' ';
        std::cout << '\n';
    }
}
