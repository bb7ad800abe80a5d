/* What a polling loop does between two polls. Private to runtime/. */
#pragma once

/* At first nothing, as a running peer answers within microseconds. Then it lets another process have the
 * core: ranks may outnumber cores. After a long wait it naps, which adds a few percent at most. */
void moe_pause(double idle_seconds);

/* Adds to `*idle_seconds` the time since `*polled`, and moves that to now. A long gap between two polls
 * counts only in part: the process was suspended, as by Ctrl-Z, and most likely its peers with it. */
void moe_count_idle_time(double *idle_seconds, double *polled);
