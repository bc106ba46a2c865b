// Usage: llama_logits FILE TOKEN... Writes the logits behind each token to stdout, in float32.
#include <cstdio>
#include <cstdlib>

#include "llama.h"

int main(int argc, char** argv) {
    if (argc < 3) return 2;
    llama_backend_init();
    llama_model* model = llama_model_load_from_file(argv[1], llama_model_default_params());
    if (!model) return 1;
    llama_context_params params = llama_context_default_params();
    params.n_threads = params.n_threads_batch = 1;
    params.type_k = params.type_v = GGML_TYPE_F32;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    llama_context* context = llama_init_from_model(model, params);
    if (!context) return 1;

    llama_batch batch = llama_batch_init(argc - 2, 0, 1);
    batch.n_tokens = argc - 2;
    for (int i = 0; i < batch.n_tokens; i++) {
        batch.token[i] = std::atoi(argv[i + 2]);
        batch.pos[i] = i;
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = 0;
        batch.logits[i] = true;
    }
    if (llama_decode(context, batch)) return 1;
    int size = llama_vocab_n_tokens(llama_model_get_vocab(model));
    for (int i = 0; i < batch.n_tokens; i++)
        std::fwrite(llama_get_logits_ith(context, i), sizeof(float), size, stdout);
}
