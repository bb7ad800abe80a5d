/* A library that is preloaded into the ranks of one host, and slows their links where tc cannot. MPI moves
 * the bytes as ever, but a request does not end before ports.h says that a real link would have ended it.
 *
 *   LINK_MBIT         the rate of each rank's port, each way
 *   LINK_LATENCY_US   added to each message
 *   LINK_FAST_PAIRS   such as "0,4 1,5": pairs with a link of their own, which is not slowed
 *
 * It serves runtime/ranks/messages.c, which tests each request where it was posted, with MPI_Testsome, and
 * calls MPI from one thread at a time. */
#include "runtime/clock.h"
#include "tests/speed/links/ports.h"

#include <assert.h>
#include <fcntl.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MOST_REQUESTS = 1024 };

typedef struct {
    const MPI_Request *request;
    port_lane lane;
    int64_t message;
} held_request;

static slow_ports *ports;
static int own_rank;
static bool is_fast[PORT_RANKS];
static held_request held[MOST_REQUESTS];
static int held_count;

static void require(bool holds, const char *complaint)
{
    if (holds)
        return;
    fprintf(stderr, "rate_limit: %s\n", complaint);
    PMPI_Abort(MPI_COMM_WORLD, 2);
    abort();
}

static double setting(const char *name)
{
    const char *text = getenv(name);
    return text ? strtod(text, NULL) : 0;
}

static void read_fast_pairs(void)
{
    for (char *text = getenv("LINK_FAST_PAIRS"); text && *text;) {
        const unsigned long one = strtoul(text, &text, 10);
        require(*text == ',', "LINK_FAST_PAIRS is not like \"0,4 1,5\"");
        const unsigned long other = strtoul(text + 1, &text, 10);
        require(one < PORT_RANKS && other < PORT_RANKS, "LINK_FAST_PAIRS names a rank above 15");
        is_fast[other] |= one == (unsigned long)own_rank;
        is_fast[one] |= other == (unsigned long)own_rank;
    }
}

static void share_ports(void)
{
    char name[64];
    snprintf(name, sizeof name, "/moerig-ports-%d", (int)getpid());
    PMPI_Bcast(name, sizeof name, MPI_CHAR, 0, MPI_COMM_WORLD);
    const int file = shm_open(name, O_CREAT | O_RDWR, 0600);
    require(file >= 0 && ftruncate(file, sizeof *ports) == 0, "cannot make shared memory");
    ports = mmap(NULL, sizeof *ports, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    require(ports != MAP_FAILED, "cannot map shared memory");
    close(file);
    if (own_rank == 0)
        ports_open(ports, setting("LINK_MBIT") * 1e6 / 8, setting("LINK_LATENCY_US") * 1e-6);
    PMPI_Barrier(MPI_COMM_WORLD);
    shm_unlink(name);
}

int MPI_Init_thread(int *argc, char ***argv, int required, int *provided)
{
    const int error = PMPI_Init_thread(argc, argv, required, provided);
    if (error != MPI_SUCCESS)
        return error;
    int ranks = 0;
    PMPI_Comm_rank(MPI_COMM_WORLD, &own_rank);
    PMPI_Comm_size(MPI_COMM_WORLD, &ranks);
    require(ranks <= PORT_RANKS, "it slows at most 16 ranks");
    require(setting("LINK_MBIT") > 0, "LINK_MBIT is not a rate");
    read_fast_pairs();
    share_ports();
    return MPI_SUCCESS;
}

static void hold(const MPI_Request *request, port_lane lane, int64_t message)
{
    assert(held_count < MOST_REQUESTS);
    held[held_count++] = (held_request){request, lane, message};
}

int MPI_Isend(const void *buf, int count, MPI_Datatype datatype, int dest, int tag, MPI_Comm comm,
              MPI_Request *request)
{
    if (count > 0 && !is_fast[dest]) {
        assert(datatype == MPI_BYTE);
        const port_lane lane = {own_rank, dest, tag};
        const int64_t message = ports_send(ports, lane, count, moe_seconds());
        if (count > BUFFERED_BYTES)
            hold(request, lane, message);
    }
    return PMPI_Isend(buf, count, datatype, dest, tag, comm, request);
}

int MPI_Irecv(void *buf, int count, MPI_Datatype datatype, int source, int tag, MPI_Comm comm,
              MPI_Request *request)
{
    if (count > 0 && !is_fast[source]) {
        const port_lane lane = {source, own_rank, tag};
        hold(request, lane, ports_receive(ports, lane, moe_seconds()));
    }
    return PMPI_Irecv(buf, count, datatype, source, tag, comm, request);
}

static bool is_due(const held_request *one, double now)
{
    return one->lane.source == own_rank ? ports_has_left(ports, one->lane, one->message, now)
                                        : ports_has_arrived(ports, one->lane, one->message, now);
}

/* MPI is shown only the requests that are due. Asking after one of the others keeps their bytes moving. */
int MPI_Testsome(int incount, MPI_Request array_of_requests[], int *outcount, int array_of_indices[],
                 MPI_Status array_of_statuses[])
{
    MPI_Request *requests = array_of_requests, shown[MOST_REQUESTS];
    assert(incount <= MOST_REQUESTS);
    for (int i = 0; i < incount; i++)
        shown[i] = requests[i];
    const double now = moe_seconds();
    int have_moved = 1;
    for (int i = held_count - 1; i >= 0; i--) {
        const uintptr_t index = ((uintptr_t)held[i].request - (uintptr_t)requests) / sizeof(MPI_Request);
        if (index >= (uintptr_t)incount)
            continue;
        if (is_due(&held[i], now)) {
            held[i] = held[--held_count];
            continue;
        }
        shown[index] = MPI_REQUEST_NULL;
        if (have_moved)
            PMPI_Request_get_status(requests[index], &have_moved, MPI_STATUS_IGNORE);
    }
    const int error = PMPI_Testsome(incount, shown, outcount, array_of_indices, array_of_statuses);
    if (*outcount == MPI_UNDEFINED)
        *outcount = 0;
    for (int i = 0; i < *outcount; i++)
        requests[array_of_indices[i]] = MPI_REQUEST_NULL;
    return error;
}
