// Runs a GGUF file on the user's own libllama, and hands the tensors that place a fault to a callback.

#include <ggml-backend.h>
#include <llama.h>

#include <cstdint>
#include <cstring>
#include <memory>
#include <unordered_set>
#include <vector>

namespace {

// `weight` is the name of the one that the node multiplies by, or empty. The data is laid out by `strides`.
using Report = void (*)(const char* name, const char* weight, const char* type, const int64_t* sizes,
                        const size_t* strides, const void* data, size_t bytes);

struct Tracer {
  std::unique_ptr<llama_model, decltype(&llama_model_free)> model{nullptr, llama_model_free};
  std::unique_ptr<llama_context, decltype(&llama_free)> context{nullptr, llama_free};
  Report report = nullptr;
  std::unordered_set<const ggml_tensor*> reported;
  std::vector<char> buffer;

  void send(const ggml_tensor* tensor, const char* weight) {
    if (ggml_is_quantized(tensor->type) || !reported.insert(tensor).second) return;
    buffer.resize(ggml_nbytes(tensor));
    ggml_backend_tensor_get(tensor, buffer.data(), 0, buffer.size());
    report(tensor->name, weight, ggml_type_name(tensor->type), tensor->ne, tensor->nb, buffer.data(),
           buffer.size());
  }
};

const ggml_tensor* weight_of(const ggml_tensor* node) {
  for (const ggml_tensor* source : node->src) {
    const ggml_tensor* base = source != nullptr && source->view_src != nullptr ? source->view_src : source;
    // A weight that is copied to another device keeps its name inside the copy's.
    const bool is_weight = base != nullptr && (std::strstr(base->name, ".weight") != nullptr ||
                                               std::strstr(base->name, ".bias") != nullptr);
    if (is_weight && base->op == GGML_OP_NONE) return base;
  }
  return nullptr;
}

// It is asked whether a node is wanted, and called again once that is computed.
bool on_node(ggml_tensor* node, bool is_asking, void* state) {
  const ggml_tensor* weight =
      node->view_src == nullptr && node->op != GGML_OP_ROPE ? weight_of(node) : nullptr;
  const bool is_choice = node->type == GGML_TYPE_I32 && std::strstr(node->name, "topk") != nullptr;
  if (is_asking) return weight != nullptr || is_choice || node->op == GGML_OP_ADD;
  auto& tracer = *static_cast<Tracer*>(state);
  // A product cannot be computed in place, so what it was given is still there.
  if (node->op == GGML_OP_MUL_MAT) tracer.send(node->src[1], "");
  tracer.send(node, weight != nullptr ? weight->name : "");
  return true;
}

}  // namespace

extern "C" {

void* tracer_load(const char* path, const char* backends, int gpu_layers, Report report) {
  ggml_backend_load_all_from_path(backends);
  llama_backend_init();
  llama_model_params params = llama_model_default_params();
  params.n_gpu_layers = gpu_layers;
  auto tracer = std::make_unique<Tracer>();
  tracer->model.reset(llama_model_load_from_file(path, params));
  tracer->report = report;
  return tracer->model ? tracer.release() : nullptr;
}

int tracer_vocabulary(void* state) {
  return llama_vocab_n_tokens(llama_model_get_vocab(static_cast<Tracer*>(state)->model.get()));
}

// An empty cache for so many tokens, of which one call has at most `at_once`.
bool tracer_begin(void* state, int tokens, int at_once, int sequences, int threads, bool flash_attention) {
  auto& tracer = *static_cast<Tracer*>(state);
  llama_context_params params = llama_context_default_params();
  params.n_ctx = tokens;
  params.n_batch = params.n_ubatch = at_once;
  params.n_seq_max = sequences;
  params.n_threads = params.n_threads_batch = threads;
  params.flash_attn_type = flash_attention ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
  params.kv_unified = true;  // or a batch is cut up by sequences
  params.cb_eval = on_node;
  params.cb_eval_user_data = &tracer;
  tracer.context.reset();
  tracer.context.reset(llama_init_from_model(tracer.model.get(), params));
  return tracer.context != nullptr;
}

// A row of logits for each token; null if llama.cpp refuses.
const float* tracer_decode(void* state, int count, llama_token* ids, llama_pos* positions,
                           llama_seq_id* sequences) {
  auto& tracer = *static_cast<Tracer*>(state);
  std::vector<int32_t> ones(count, 1);
  std::vector<int8_t> wanted(count, 1);
  std::vector<llama_seq_id*> owners(count);
  for (int token = 0; token < count; ++token) owners[token] = sequences + token;
  tracer.reported.clear();
  const llama_batch batch{count, ids, nullptr, positions, ones.data(), owners.data(), wanted.data()};
  return llama_decode(tracer.context.get(), batch) == 0 ? llama_get_logits(tracer.context.get()) : nullptr;
}
}
