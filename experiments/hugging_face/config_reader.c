/* Reading takes each key that it implements out of the object. Those that are left must be in the table. */
#include "experiments/hugging_face/config.h"
#include "experiments/hugging_face/settings.h"

#include <float.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/param.h>

/* They describe the file, how it was trained or how to run it, or they go with a key that must be off. */
/* clang-format off */
static const char *const harmless_keys[] = {
    "_name_or_path", "_commit_hash", "transformers_version", "transformers.js_config", "unsloth_version",
    "unsloth_fixed", "dtype", "torch_dtype", "is_llama_config", "tokenizer_class", "id2label", "label2id",
    "initializer_range", "router_aux_loss_coef", "pretraining_tp", "gradient_checkpointing", "problem_type",
    "_attn_implementation", "_attn_implementation_autoset", "attn_implementation", "_experts_implementation",
    "_flash_attn_2_enabled", "chunk_size_feed_forward", "use_cache", "return_dict", "output_router_logits",
    "output_attentions", "output_hidden_states", "do_sample", "temperature", "top_p", "max_length",
    "max_window_layers", "top_k", "max_new_tokens", "repetition_penalty", "num_beams",
};
/* clang-format on */

/* Features that moerig lacks. Null always stands for their absence, and so does `off`, which is JSON. */
static const struct {
    const char *key, *off, *lack;
} features[] = {
    {"hidden_act", "\"silu\"", "moerig's experts are SwiGLU"},
    {"attention_bias", "false", "moerig's model has no biases"},
    {"mlp_bias", "false", "moerig's model has no biases"},
    {"qkv_bias", "false", "moerig's model has no biases"},
    {"use_qk_norm", "true", "the model_type decides that"},
    {"clip_qkv", "null", "moerig does not clip queries, keys or values"},
    {"decoder_sparse_step", "1", "moerig has no dense layers among those with experts"},
    {"mlp_only_layers", "[]", "moerig has no dense layers among those with experts"},
    {"shared_expert_intermediate_size", "0", "moerig reads no shared experts"},
    {"norm_topk_prob", "true", "this model_type always renormalises"},
    {"rope_interleaved", "false", "moerig turns a head's two halves, not its neighbouring pairs"},
    {"partial_rotary_factor", "1", "moerig turns the whole of a head"},
    {"rope_type", "\"default\"", "moerig does not scale rotary positions"},
    {"type", "\"default\"", "moerig does not scale rotary positions"},
    {"use_sliding_window", "false", "moerig has no sliding window"},
    {"quantization_config", "null", "moerig reads no quantised weights"},
    {"auto_map", "null", "moerig cannot run a model's own code"},
    {"is_encoder_decoder", "false", "moerig's model is a decoder"},
    {"attention_dropout", "0",
     "moerig takes its dropout from --dropout; it acts only in training, so set it to 0"},
    {"router_jitter_noise", "0", "moerig adds no such noise; it acts only in training, so set it to 0"},
};

static moe_status refuse_value(const char *key, const json_t *value, const char *reason)
{
    char *text = json_dumps(value, JSON_ENCODE_ANY | JSON_REAL_PRECISION(9));
    moe_set_error("%s is %.100s, but %s", key, text ? text : "missing", reason);
    free(text);
    return MOE_BAD_INPUT;
}

static bool is_absent(const json_t *value)
{
    return !value || json_is_null(value);
}

static bool equals(const json_t *value, const char *text)
{
    json_t *other = json_loads(text, JSON_DECODE_ANY, NULL);
    const bool are_equal = json_is_number(value) && json_is_number(other)
                               ? json_number_value(value) == json_number_value(other)
                           : json_is_string(value) && json_is_string(other)
                               ? strcasecmp(json_string_value(value), json_string_value(other)) == 0
                               : json_equal(value, other);
    json_decref(other);
    return are_equal;
}

static moe_status check_left_key(const char *key, const json_t *value)
{
    for (size_t row = 0; row < sizeof harmless_keys / sizeof *harmless_keys; row++)
        if (strcmp(key, harmless_keys[row]) == 0)
            return MOE_OK;
    for (size_t row = 0; row < sizeof features / sizeof *features; row++)
        if (strcmp(key, features[row].key) == 0)
            return is_absent(value) || equals(value, features[row].off)
                       ? MOE_OK
                       : refuse_value(key, value, features[row].lack);
    return refuse_value(
        key, value, "moerig does not know that key; remove it if it changes nothing that the model computes");
}

static moe_status check_left_keys(json_t *object)
{
    for (void *at = json_object_iter(object); at; at = json_object_iter_next(object, at))
        MOE_TRY(check_left_key(json_object_iter_key(at), json_object_iter_value(at)));
    return MOE_OK;
}

/* An optional size that is absent is left as it was. */
static moe_status take_size(json_t *object, const char *key, bool is_optional, int *size)
{
    const json_t *value = json_object_get(object, key);
    if (!is_absent(value) || !is_optional) {
        if (json_integer_value(value) < 1 || json_integer_value(value) > INT32_MAX)
            return refuse_value(key, value, "it must be a whole number above 0");
        *size = (int)json_integer_value(value);
    }
    json_object_del(object, key);
    return MOE_OK;
}

static moe_status take_real(json_t *object, const char *key, float *real)
{
    const json_t *value = json_object_get(object, key);
    if (!(json_number_value(value) >= FLT_MIN && json_number_value(value) <= FLT_MAX))
        return refuse_value(key, value, "it must be a number above 0");
    *real = (float)json_number_value(value);
    json_object_del(object, key);
    return MOE_OK;
}

static moe_status take_flag(json_t *object, const char *key, bool *flag)
{
    const json_t *value = json_object_get(object, key);
    if (!is_absent(value) && !json_is_boolean(value))
        return refuse_value(key, value, "it must be true or false");
    *flag = json_is_true(value);
    json_object_del(object, key);
    return MOE_OK;
}

static moe_status take_family(json_t *object, const moe_hf_family **family)
{
    const json_t *type = json_object_get(object, "model_type");
    char known[256] = "moerig reads only";
    *family = NULL;
    for (int row = 0; row < moe_hf_family_count; row++) {
        if (json_is_string(type) && moe_same_name(json_string_value(type), moe_hf_families[row].type))
            *family = &moe_hf_families[row];
        snprintf(known + strlen(known), sizeof known - strlen(known), "%s %s", row > 0 ? "," : "",
                 moe_hf_families[row].type);
    }
    if (!*family)
        return refuse_value("model_type", type, known);
    const json_t *classes = json_object_get(object, "architectures");
    snprintf(known, sizeof known, "\"%s\"", (*family)->architecture);
    if (!is_absent(classes) && (json_array_size(classes) != 1 || !equals(json_array_get(classes, 0), known)))
        return refuse_value("architectures", classes, "moerig reads only the ForCausalLM of its model_type");
    json_object_del(object, "model_type");
    json_object_del(object, "architectures");

    json_t *defaults = json_loads((*family)->defaults, 0, NULL);
    return json_object_update_missing_new(object, defaults) == 0 ? MOE_OK : MOE_FAIL("out of memory");
}

/* transformers 5 renames the count of experts in some families, and reads either name in all. */
static moe_status take_experts(json_t *object, const moe_hf_family *family, moe_model_config *model)
{
    int plain = 0, local = 0;
    MOE_TRY(take_size(object, "num_experts", true, &plain));
    MOE_TRY(take_size(object, "num_local_experts", true, &local));
    if (plain && local && plain != local)
        return MOE_REFUSE("num_experts is %d, but num_local_experts is %d; remove the wrong one", plain,
                          local);
    model->experts = plain ? plain : local;
    if (model->experts == 0)
        return refuse_value(family->experts_key, NULL, "it must be a whole number above 0");
    json_object_del(object, "intermediate_size"); /* if it is still here, it is that of dense layers */
    MOE_TRY(take_size(object, "num_experts_per_tok", false, &model->top_k));
    return family->has_norm_topk_prob ? take_flag(object, "norm_topk_prob", &model->renormalise) : MOE_OK;
}

static moe_status take_sizes(json_t *object, const moe_hf_family *family, moe_model_config *model)
{
    *model = (moe_model_config){.qk_norm = family->qk_norm, .experts = 1, .top_k = 1, .renormalise = true};
    MOE_TRY(take_size(object, "vocab_size", false, &model->vocab));
    MOE_TRY(take_size(object, "hidden_size", false, &model->width));
    MOE_TRY(take_size(object, "num_hidden_layers", false, &model->layers));
    MOE_TRY(take_size(object, "num_attention_heads", false, &model->heads));
    model->kv_heads = model->heads;
    model->head_size = model->width / model->heads;
    MOE_TRY(take_size(object, "num_key_value_heads", true, &model->kv_heads));
    MOE_TRY(take_size(object, "head_dim", true, &model->head_size));
    MOE_TRY(take_size(object, "max_position_embeddings", false, &model->context));
    MOE_TRY(take_size(object, family->expert_width_key, false, &model->expert_width));
    MOE_TRY(take_real(object, "rms_norm_eps", &model->norm_epsilon));
    MOE_TRY(take_flag(object, "tie_word_embeddings", &model->tied_embeddings));
    return family->experts_key ? take_experts(object, family, model) : MOE_OK;
}

/* transformers 4 has rope_theta beside rope_scaling, and 5 has it within rope_parameters. */
static moe_status take_rotary(json_t *object, const char *key, float *base)
{
    json_t *rotary = json_object_get(object, key);
    if (!is_absent(rotary) && !json_is_object(rotary))
        return refuse_value(key, rotary, "it must be an object or null");
    if (json_object_get(rotary, "rope_theta"))
        MOE_TRY(take_real(rotary, "rope_theta", base));
    if (check_left_keys(rotary) != MOE_OK)
        return refuse_value(key, rotary, "moerig has only plain rotary positions, without scaling");
    json_object_del(object, key);
    return MOE_OK;
}

/* A window that spans the longest context hides nothing. */
static moe_status take_window(json_t *object, moe_hf_config *config)
{
    const json_t *window = json_object_get(object, "sliding_window");
    const bool is_on = !is_absent(window) && !strstr(config->family->defaults, "use_sliding_window");
    if (is_on && json_integer_value(window) < config->model.context)
        return refuse_value("sliding_window", window,
                            "moerig has no sliding window; lower max_position_embeddings to it, and use no "
                            "longer --context");
    config->window = is_on ? (int)MIN(json_integer_value(window), INT32_MAX) : 0;
    const json_t *layers = json_object_get(object, "layer_types");
    for (size_t layer = 0; layer < json_array_size(layers); layer++)
        if (!equals(json_array_get(layers, layer), "\"full_attention\""))
            return refuse_value("layer_types", json_array_get(layers, layer),
                                "moerig has only full_attention in every layer");
    json_object_del(object, "sliding_window");
    json_object_del(object, "layer_types");
    return MOE_OK;
}

static int32_t id_of(const json_t *value)
{
    const json_int_t id = json_is_integer(value) ? json_integer_value(value) : -1;
    return id >= 0 && id <= INT32_MAX ? (int32_t)id : -1;
}

/* Without the key, it leaves the ids as they were. */
static moe_status read_end_tokens(const json_t *object, moe_hf_special_tokens *tokens)
{
    const json_t *ends = json_object_get(object, "eos_token_id");
    if (is_absent(ends))
        return MOE_OK;
    const size_t count = json_is_array(ends) ? json_array_size(ends) : 1;
    if (count > MOE_HF_MOST_END_TOKENS)
        return MOE_REFUSE("eos_token_id lists more than %d ids; keep fewer", MOE_HF_MOST_END_TOKENS);
    tokens->end_count = (int)count;
    for (size_t index = 0; index < count; index++) {
        tokens->ends[index] = id_of(json_is_array(ends) ? json_array_get(ends, index) : ends);
        if (tokens->ends[index] < 0)
            return refuse_value("eos_token_id", ends, "it must be an id, a list of ids or null");
    }
    return MOE_OK;
}

static moe_status take_tokens(json_t *object, moe_hf_special_tokens *tokens)
{
    *tokens = (moe_hf_special_tokens){.begin = id_of(json_object_get(object, "bos_token_id")),
                                      .pad = id_of(json_object_get(object, "pad_token_id"))};
    MOE_TRY(read_end_tokens(object, tokens));
    json_object_del(object, "bos_token_id");
    json_object_del(object, "pad_token_id");
    json_object_del(object, "eos_token_id");
    return MOE_OK;
}

static moe_status take_config(json_t *object, moe_hf_config *config)
{
    enum { MOST_CONTEXT = 1 << 20 };
    moe_model_config *model = &config->model;
    MOE_TRY(take_family(object, &config->family));
    MOE_TRY(take_sizes(object, config->family, model));
    MOE_TRY(take_real(object, "rope_theta", &model->rotary_base));
    MOE_TRY(take_rotary(object, "rope_parameters", &model->rotary_base));
    MOE_TRY(take_rotary(object, "rope_scaling", &model->rotary_base));
    MOE_TRY(take_window(object, config));
    MOE_TRY(take_tokens(object, &config->tokens));
    MOE_TRY(check_left_keys(object));
    model->context = model->context < MOST_CONTEXT ? model->context : MOST_CONTEXT;
    if (moe_model_config_check(model) == MOE_OK)
        return MOE_OK;
    const char *why = moe_error_message(); /* its advice is about options, which have no say here */
    return MOE_REFUSE("moerig cannot run a model of this shape: %.*s", (int)strcspn(why, ";"), why);
}

moe_status moe_hf_config_read(const char *folder, moe_hf_config *config)
{
    json_t *object = NULL;
    moe_status status = moe_hf_settings_read(folder, MOE_HF_CONFIG, &object);
    if (status == MOE_OK)
        status = moe_hf_settings_locate(folder, MOE_HF_CONFIG, take_config(object, config));
    json_decref(object);
    return status;
}

moe_status moe_hf_read_special_tokens(const char *folder, moe_hf_special_tokens *tokens)
{
    moe_hf_config config;
    MOE_TRY(moe_hf_config_read(folder, &config));
    *tokens = config.tokens;
    if (!moe_folder_holds(folder, MOE_HF_GENERATION_CONFIG))
        return MOE_OK;
    json_t *object = NULL;
    moe_status status = moe_hf_settings_read(folder, MOE_HF_GENERATION_CONFIG, &object);
    if (status == MOE_OK)
        status = moe_hf_settings_locate(folder, MOE_HF_GENERATION_CONFIG, read_end_tokens(object, tokens));
    json_decref(object);
    return status;
}
