#include "experiments/options/presets.h"

/* A symbol, and the name of the preset and of its file. */
#define PRESETS(X) \
    X(cpu, "cpu") X(tiny, "tiny") X(base, "base") X(risers, "base-risers") X(1b, "1b") X(pairs, "3b-pairs")

/* The assembler finds the file from the repository's root, where the compiler runs. */
#define EMBED(symbol, name)                                          \
    __asm__(".pushsection .rodata\n"                                 \
            ".global moe_preset_" #symbol "\n"                       \
            ".hidden moe_preset_" #symbol "\n"                       \
            "moe_preset_" #symbol ":\n"                              \
            ".incbin \"experiments/options/presets/" name ".ini\"\n" \
            ".byte 0\n"                                              \
            ".popsection");                                          \
    extern const char moe_preset_##symbol[] __attribute__((visibility("hidden")));
PRESETS(EMBED)

#define ROW(symbol, name) {name, "preset " name, moe_preset_##symbol},
#define LISTED(symbol, name) " " name

static const struct {
    const char *name, *place, *text;
} presets[] = {PRESETS(ROW)};

moe_status moe_preset_apply(moe_options *options, const char *name)
{
    for (size_t i = 0; i < sizeof presets / sizeof *presets; i++)
        if (moe_same_name(name, presets[i].name))
            return moe_options_read_text(options, presets[i].text, presets[i].place, MOE_SOURCE_PRESET);
    return MOE_REFUSE("there is no preset '%s'; choose one of:%s (--config takes a file)", name,
                      PRESETS(LISTED));
}
