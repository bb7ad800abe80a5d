#include "tests/speed/links/ports.h"

#include <assert.h>
#include <math.h>
#include <sys/param.h>

static lane_state *state_of(slow_ports *ports, port_lane lane)
{
    assert(lane.source < PORT_RANKS && lane.destination < PORT_RANKS && lane.topic < PORT_TOPICS);
    return &ports->lanes[(lane.source * PORT_RANKS + lane.destination) * PORT_TOPICS + lane.topic];
}

static double *bytes_left(lane_state *lane)
{
    return &lane->bytes[lane->crossed % LANE_MESSAGES];
}

static bool can_move(lane_state *lane)
{
    return lane->crossed < lane->sends &&
           (lane->crossed < lane->receives || *bytes_left(lane) <= BUFFERED_BYTES);
}

/* Moves the bytes on until `now`, or until a message has crossed, which it tells. A lane has its share of the
 * busier of its two ports. */
static bool flow(slow_ports *ports, double now)
{
    int leaving[PORT_RANKS] = {0}, entering[PORT_RANKS] = {0}, first = -1;
    for (int i = 0; i < ports->moving_count; i++) {
        leaving[ports->lanes[ports->moving[i]].name.source]++;
        entering[ports->lanes[ports->moving[i]].name.destination]++;
    }
    double next = INFINITY;
    for (int i = 0; i < ports->moving_count; i++) {
        lane_state *lane = &ports->lanes[ports->moving[i]];
        const int sharers = MAX(leaving[lane->name.source], entering[lane->name.destination]);
        const double end = ports->seconds + fmax(*bytes_left(lane), 0) * sharers / ports->bytes_per_second;
        first = end < next ? i : first;
        next = fmin(next, end);
    }
    const double until = fmax(ports->seconds, fmin(now, next));
    for (int i = 0; i < ports->moving_count; i++) {
        lane_state *lane = &ports->lanes[ports->moving[i]];
        const int sharers = MAX(leaving[lane->name.source], entering[lane->name.destination]);
        *bytes_left(lane) -= (until - ports->seconds) * ports->bytes_per_second / sharers;
    }
    ports->seconds = until;
    ports->next_seconds = next;
    if (next > now)
        return false;
    lane_state *lane = &ports->lanes[ports->moving[first]];
    lane->crossed_seconds[lane->crossed % LANE_MESSAGES] = next;
    lane->crossed++;
    lane->is_moving = can_move(lane);
    if (!lane->is_moving)
        ports->moving[first] = ports->moving[--ports->moving_count];
    return true;
}

static void catch_up(slow_ports *ports, double now)
{
    while (flow(ports, now))
        continue;
}

void ports_open(slow_ports *ports, double bytes_per_second, double latency_seconds)
{
    pthread_mutexattr_t shared;
    pthread_mutexattr_init(&shared);
    pthread_mutexattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    pthread_mutex_init(&ports->lock, &shared);
    pthread_mutexattr_destroy(&shared);
    ports->bytes_per_second = bytes_per_second;
    ports->latency_seconds = latency_seconds;
    ports->next_seconds = INFINITY;
}

static int64_t post(slow_ports *ports, port_lane name, bool is_send, double bytes, double now)
{
    lane_state *lane = state_of(ports, name);
    pthread_mutex_lock(&ports->lock);
    catch_up(ports, now);
    lane->name = name;
    const int64_t message = is_send ? lane->sends++ : lane->receives++;
    assert(lane->sends - MIN(lane->receives, lane->crossed) < LANE_MESSAGES / 2);
    if (is_send)
        lane->bytes[message % LANE_MESSAGES] = bytes;
    if (!lane->is_moving && can_move(lane)) {
        lane->is_moving = true;
        ports->moving[ports->moving_count++] = (int)(lane - ports->lanes);
        catch_up(ports, now);
    }
    pthread_mutex_unlock(&ports->lock);
    return message;
}

int64_t ports_send(slow_ports *ports, port_lane lane, double bytes, double now)
{
    return post(ports, lane, true, bytes, now);
}

int64_t ports_receive(slow_ports *ports, port_lane lane, double now)
{
    return post(ports, lane, false, 0, now);
}

/* A poll takes the lock only when there is news. */
bool ports_has_left(slow_ports *ports, port_lane lane, int64_t message, double now)
{
    if (now >= ports->next_seconds) {
        pthread_mutex_lock(&ports->lock);
        catch_up(ports, now);
        pthread_mutex_unlock(&ports->lock);
    }
    return state_of(ports, lane)->crossed > message;
}

bool ports_has_arrived(slow_ports *ports, port_lane lane, int64_t message, double now)
{
    return ports_has_left(ports, lane, message, now) &&
           now >= state_of(ports, lane)->crossed_seconds[message % LANE_MESSAGES] + ports->latency_seconds;
}
