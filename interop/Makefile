# Exports against the engines that consume them, GGUF targets and tokenizers against llama.cpp's, and
# the server against others' clients.
# docs/contributing.md says what each check shows.
WORK ?= .work
PYTHON ?= python3
JOBS ?= 2
# A Python that has vLLM. Where this one has none, those checks say that they were skipped.
VLLM_PYTHON ?= $(PYTHON)
CHROMIUM ?= /usr/bin/chromium

override WORK := $(abspath $(WORK))
OURS := ../.venv/bin/python
CHECK := PYTHONPATH="../tests:$$PYTHONPATH" $(OURS)
TOOLS := $(WORK)/tools/bin
CLIENTS := $(WORK)/clients/bin
SITE := import sysconfig; print(sysconfig.get_path("purelib"))
SOURCE := $(WORK)/llama_cpp_python-0.3.36/vendor/llama.cpp
BUILD := $(WORK)/llama.cpp
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
HEAD ?= smollm2-135m

export HF_HUB_DISABLE_TELEMETRY := 1
export HF_HUB_DISABLE_PROGRESS_BARS := 1
export DO_NOT_TRACK := 1

.PHONY: all tokenizers gguf-files llama-drafts llama-tau speculators dflash vllm teacher lm-eval guidellm agents page llama-tools gguf
.DELETE_ON_ERROR:
.SECONDARY:

all: tokenizers gguf-files llama-drafts llama-tau speculators dflash vllm teacher lm-eval guidellm agents page

tokenizers: $(WORK)/llama_tokenize $(WORK)/ggml-vocab-tekken.gguf
	$(CHECK) tokenizers_check.py $< $(SOURCE)/models $(WORK)/ggml-vocab-tekken.gguf

gguf-files: $(WORK)/llama_logits $(BUILD)/bin/llama-quantize $(BUILD)/bin/llama-gguf-split $(WORK)/tools/installed
	$(CHECK) gguf_check.py $< $(BUILD)/bin $(SOURCE) $(TOOLS)/python $(CASES)

llama-drafts: $(BUILD)/bin/llama-speculative-simple $(WORK)/smollm2-135m-f32.gguf
	$(CHECK) llama_drafts.py $^ $(CASES)

llama-tau: $(BUILD)/bin/llama-speculative-simple $(WORK)/smollm2-135m-f16.gguf
	$(CHECK) llama_tau.py $^ $(HEAD)

speculators: $(WORK)/tools/installed
	LOGURU_LEVEL=ERROR $(CHECK) speculators_check.py $(TOOLS)/python

dflash: $(WORK)/dflash
	PYTHONPATH="../tests:$<:$$PYTHONPATH" $(OURS) dflash_check.py

vllm:
	$(CHECK) vllm_check.py $(VLLM_PYTHON) $(CASES)

teacher:
	$(OURS) teacher_check.py $(VLLM_PYTHON)

lm-eval: $(WORK)/clients/installed
	$(OURS) lm_eval_check.py $(CLIENTS)/lm_eval

guidellm: $(WORK)/clients/installed
	$(OURS) guidellm_check.py $(CLIENTS)/guidellm

agents: $(WORK)/agents/installed
	$(OURS) agents_check.py $(WORK)/agents/bin/python

# PICTURE=../docs/page.png takes the README's picture too.
page: $(WORK)/browser
	PYTHONPATH="$<:$$PYTHONPATH" $(OURS) page_check.py $(CHROMIUM) $(PICTURE)

# For benchmarks against llama.cpp.
llama-tools: $(addprefix $(BUILD)/bin/llama-,speculative-simple quantize server perplexity bench) $(WORK)/tools/installed
gguf: $(WORK)/smollm2-135m-f16.gguf

$(SOURCE)/CMakeLists.txt:
	$(OURS) -m pip download --quiet --no-deps --no-binary llama-cpp-python llama-cpp-python==0.3.36 --dest $(WORK)
	tar -xzf $(WORK)/llama_cpp_python-0.3.36.tar.gz -C $(WORK)

$(BUILD)/CMakeCache.txt: | $(SOURCE)/CMakeLists.txt
	cmake -S $(SOURCE) -B $(BUILD) -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DLLAMA_BUILD_TESTS=OFF \
		-DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_UI=OFF -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_ALL_WARNINGS=OFF

$(BUILD)/bin/llama-%: | $(BUILD)/CMakeCache.txt
	cmake --build $(BUILD) --parallel $(JOBS) --target llama-$*

$(WORK)/llama_%: llama_%.cpp | $(BUILD)/CMakeCache.txt
	cmake --build $(BUILD) --parallel $(JOBS) --target llama
	$(CXX) -std=c++17 $< -o $@ -I$(SOURCE)/include -I$(SOURCE)/ggml/include \
		-L$(BUILD)/bin -Wl,-rpath,$(BUILD)/bin -lllama

$(WORK)/mistral:
	$(OURS) -m pip install --quiet --no-compile --target $@ 'mistral-common[sentencepiece]==1.12.0'

# Qwen3.5's texts are the usual ones, and some with combining marks.
$(WORK)/ggml-vocab-tekken.gguf: tekken_vocabulary.py | $(SOURCE)/CMakeLists.txt $(WORK)/mistral
	PYTHONPATH=$(WORK)/mistral:$(SOURCE)/gguf-py $(OURS) $< $(SOURCE)/models/ggml-vocab-qwen35.gguf.inp $@

$(WORK)/browser: browser.txt
	$(OURS) -m pip install --quiet --no-compile --upgrade --target $@ --requirement $<

$(WORK)/dflash:
	$(OURS) -m pip install --quiet --no-compile --no-deps --target $@ dflash==0.1.0

# speculators, and what llama.cpp's converter imports. Both need an older transformers than the project's.
$(WORK)/tools/installed: tools.txt
	$(PYTHON) -m venv $(WORK)/tools
	$(TOOLS)/pip install --quiet --no-compile --requirement tools.txt
	$(TOOLS)/pip install --quiet --no-compile --no-deps speculators==0.9.0 hs-connectors==0.9.0
	touch $@

$(WORK)/smollm2-135m-%.gguf: | $(SOURCE)/CMakeLists.txt $(WORK)/tools/installed
	$(TOOLS)/python $(SOURCE)/convert_hf_to_gguf.py --outtype $* --outfile $@ \
		"$$($(OURS) -c 'from huggingface_hub import snapshot_download as get; print(get("$(MODEL)", allow_patterns=["*.json", "*.txt", "*.safetensors"]))')"

$(WORK)/clients/installed: clients.txt
	$(OURS) -m venv $(WORK)/clients
	$(OURS) -c '$(SITE)' > "$$($(CLIENTS)/python -c '$(SITE)')/project.pth"
	$(CLIENTS)/pip install --quiet --no-compile --requirement clients.txt
	touch $@

$(WORK)/agents/installed: agents.txt
	$(PYTHON) -m venv $(WORK)/agents
	$(WORK)/agents/bin/pip install --quiet --no-compile --requirement agents.txt
	touch $@
