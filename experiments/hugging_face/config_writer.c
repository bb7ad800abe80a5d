/* Writes the keys of transformers 4, which 5 reads too. Each family has its own defaults, so none is relied
 * on. */
#include "experiments/hugging_face/config.h"

static const char *const torch_types[MOE_FLOAT_TYPES] = {
    [MOE_FP32] = "float32", [MOE_BF16] = "bfloat16", [MOE_FP16] = "float16"};

static json_t *id_or_null(int32_t id, int vocab)
{
    return id >= 0 && id < vocab ? json_integer(id) : json_null();
}

static json_t *end_tokens(const moe_hf_special_tokens *tokens, int vocab)
{
    if (tokens->end_count <= 1)
        return id_or_null(tokens->end_count ? tokens->ends[0] : -1, vocab);
    json_t *ids = json_array();
    for (int index = 0; index < tokens->end_count; index++)
        json_array_append_new(ids, json_integer(tokens->ends[index]));
    return ids;
}

moe_status moe_hf_config_write(const moe_hf_config *config, moe_float_type type, char **text)
{
    const moe_hf_family *family = config->family;
    const moe_model_config *model = &config->model;
    const struct {
        const char *key; /* NULL where the family has none */
        json_t *value;
    } members[] = {
        {"architectures", json_pack("[s]", family->architecture)},
        {"model_type", json_string(family->type)},
        {"vocab_size", json_integer(model->vocab)},
        {"hidden_size", json_integer(model->width)},
        {"num_hidden_layers", json_integer(model->layers)},
        {"num_attention_heads", json_integer(model->heads)},
        {"num_key_value_heads", json_integer(model->kv_heads)},
        {"head_dim", json_integer(model->head_size)},
        {"max_position_embeddings", json_integer(model->context)},
        {"hidden_act", json_string("silu")},
        {family->expert_width_key, json_integer(model->expert_width)},
        {family->experts_key, json_integer(model->experts)},
        {family->experts_key ? "num_experts_per_tok" : NULL, json_integer(model->top_k)},
        {family->has_norm_topk_prob ? "norm_topk_prob" : NULL, json_boolean(model->renormalise)},
        {"rms_norm_eps", json_real(moe_float_as_written(model->norm_epsilon))},
        {"rope_theta", json_real(moe_float_as_written(model->rotary_base))},
        {"sliding_window", config->window > 0 ? json_integer(config->window) : json_null()},
        {"tie_word_embeddings", json_boolean(model->tied_embeddings)},
        {"bos_token_id", id_or_null(config->tokens.begin, model->vocab)},
        {"eos_token_id", end_tokens(&config->tokens, model->vocab)},
        {"pad_token_id", id_or_null(config->tokens.pad, model->vocab)},
        {"torch_dtype", json_string(torch_types[type])},
    };
    json_t *object = json_object();
    int failures = 0;
    for (size_t index = 0; index < sizeof members / sizeof *members; index++) {
        if (members[index].key)
            failures += json_object_set(object, members[index].key, members[index].value) != 0;
        json_decref(members[index].value);
    }
    *text = failures ? NULL : json_dumps(object, JSON_INDENT(2) | JSON_SORT_KEYS | JSON_REAL_PRECISION(9));
    json_decref(object);
    return *text ? MOE_OK : MOE_FAIL("out of host memory for " MOE_HF_CONFIG);
}
