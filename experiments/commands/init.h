/* train --init: a run that starts from another model's weights. */
#pragma once

#include "experiments/commands/trained.h"

/* Takes the model's shape into the options, refuses any that contradicts it, and makes its path absolute. Not
 * collective; it writes nothing. */
moe_status moe_init_options(moe_options *options);

/* Refuses an --init other than the one in a resumed run's stored config, as it would have no effect. */
moe_status moe_init_check_resumed(const moe_options *options, const char *stored_text);

/* Opens the model, and refuses planned data whose ids are not its own. Collective; its failure is agreed.
 * moe_trained_close follows it. */
moe_status moe_init_open(moe_session *session, moe_trained *trained);
