/* The launcher. mpirun only starts the ranks and wires up MPI: it mangles some arguments, hides whether
 * output is a terminal, turns Ctrl-C into status 1, and reports every exit status at length. So each rank
 * calls the launcher back on a socket, is handed the real arguments and output, and is signalled directly.
 * What mpirun has to say is kept, and shown only after an end that no rank explained. */
#include "experiments/commands/launch_link.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <omp.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

typedef struct {
    int listener, signals;       /* a socket and a signalfd */
    int arguments, endings, log; /* files in memory: two of the link's, and mpirun's output */
    char address[MOE_LINK_ADDRESS_BYTES];
    sigset_t old_mask;
    pid_t mpirun;
    struct {
        int link;
        pid_t process;
    } ranks[MOE_MAX_RANKS];
    int joined;
    int stop_signal; /* the first one passed on, or 0 */
} launcher;

/* Unless the user has set them. All ranks are on this host, so only shared memory is needed;
 * and containers often forbid one process to read another's memory. */
static const char *const MPIRUN_SETTINGS[][2] = {
    {"OMPI_MCA_pml", "ob1"},
    {"OMPI_MCA_btl", "^tcp,openib,ofi,uct,usnic"},
    {"OMPI_MCA_btl_vader_single_copy_mechanism", "none"},
};

/* By default a thread spins for milliseconds, on the core that the thread it waits for needs if the machine
 * is busy. This many turns take some tens of microseconds. Gives whether the setting is new. */
static bool limit_spinning(void)
{
    return !getenv("GOMP_SPINCOUNT") && !getenv("OMP_WAIT_POLICY") &&
           setenv("GOMP_SPINCOUNT", "1000", 0) == 0;
}

bool moe_find_program(char path[PATH_MAX])
{
    memset(path, 0, PATH_MAX);
    if (readlink("/proc/self/exe", path, PATH_MAX - 1) <= 0)
        return false;
    if (access(path, X_OK) != 0) /* it ends in " (deleted)" */
        snprintf(path, PATH_MAX, "/proc/%d/exe", (int)getpid());
    return true;
}

void moe_restart_to_spin_less(char *const *argv)
{
    char program[PATH_MAX];
    if (omp_get_max_threads() > 1 && moe_find_program(program) && limit_spinning())
        execv(program, argv); /* if this fails, the results are the same */
}

static moe_status store_arguments(int file, char *const *argv)
{
    for (char *const *argument = argv; *argument; argument++) {
        const ssize_t bytes = (ssize_t)strlen(*argument) + 1;
        if (write(file, *argument, bytes) != bytes)
            return MOE_FAIL("cannot store the ranks' arguments: %s", strerror(errno));
    }
    return MOE_OK;
}

static moe_status prepare(launcher *self, char *const *argv)
{
    sigset_t handled;
    sigemptyset(&handled);
    const int signals[] = {SIGINT, SIGTERM, SIGUSR1, SIGTSTP, SIGCHLD};
    for (size_t i = 0; i < sizeof signals / sizeof *signals; i++)
        sigaddset(&handled, signals[i]);
    if (moe_heeds_hang_up())
        sigaddset(&handled, SIGHUP);
    signal(SIGCHLD, SIG_DFL); /* ignored, it would take mpirun's exit status with it */
    sigprocmask(SIG_BLOCK, &handled, &self->old_mask);

    self->signals = signalfd(-1, &handled, SFD_CLOEXEC);
    self->arguments = memfd_create("arguments", MFD_CLOEXEC);
    self->endings = memfd_create("endings", MFD_CLOEXEC);
    self->log = memfd_create("mpirun", MFD_CLOEXEC);
    if (self->signals < 0 || self->arguments < 0 || self->endings < 0 || self->log < 0 ||
        fcntl(self->endings, F_SETFL, O_APPEND) != 0 || fcntl(self->log, F_SETFL, O_APPEND) != 0)
        return MOE_FAIL("cannot prepare to start the ranks: %s", strerror(errno));
    MOE_TRY(store_arguments(self->arguments, argv));
    return moe_link_listen(&self->listener, self->address);
}

/* In the child. Its own process group keeps the terminal's signals from mpirun and the ranks. */
static void become_mpirun(const launcher *self, pid_t parent, char *const *command)
{
    setpgid(0, 0);
    if (prctl(PR_SET_PDEATHSIG, SIGTERM) != 0 || getppid() != parent)
        _exit(MOE_FAILED);
    sigprocmask(SIG_SETMASK, &self->old_mask, NULL);
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(self->log, STDOUT_FILENO);
    dup2(self->log, STDERR_FILENO);

    limit_spinning();
    setenv(MOE_LINK_VARIABLE, self->address, 1);
    for (size_t i = 0; i < sizeof MPIRUN_SETTINGS / sizeof *MPIRUN_SETTINGS; i++)
        setenv(MPIRUN_SETTINGS[i][0], MPIRUN_SETTINGS[i][1], 0);
    execvp(command[0], command);
    dprintf(STDERR_FILENO, "%s: %s; install Open MPI ('make deps' does), or use --ranks 1", command[0],
            strerror(errno));
    _exit(MOE_FAILED);
}

static moe_status start_mpirun(launcher *self, int ranks)
{
    char program[PATH_MAX], count[16], host[32];
    if (!moe_find_program(program))
        return MOE_FAIL("cannot find this program, to start its ranks: %s", strerror(errno));
    snprintf(count, sizeof count, "%d", ranks);
    snprintf(host, sizeof host, "localhost:%d", ranks);
    char *const command[] = {
        "mpirun",
        "--allow-run-as-root",
        "--oversubscribe",
        "--bind-to",
        "none",
        "--host",
        host,
        "-n",
        count,
        program,
        NULL,
    };

    fflush(NULL);
    const pid_t parent = getpid();
    self->mpirun = fork();
    if (self->mpirun == 0)
        become_mpirun(self, parent, command);
    return self->mpirun > 0 ? MOE_OK : MOE_FAIL("cannot start mpirun: %s", strerror(errno));
}

/* A rank that has ended has closed its link, and its number may be another process's by now. */
static void signal_ranks(const launcher *self, int signal_number)
{
    for (int i = 0; i < self->joined; i++) {
        struct pollfd link = {.fd = self->ranks[i].link};
        if (poll(&link, 1, 0) == 0)
            kill(self->ranks[i].process, signal_number);
    }
}

static void admit_rank(launcher *self)
{
    const int files[MOE_LINK_FILES] = {self->arguments, self->endings, STDOUT_FILENO, STDERR_FILENO};
    int link = -1;
    pid_t process = 0;
    if (moe_link_accept(self->listener, files, &link, &process) != MOE_OK)
        return; /* the rank fails on its side, and says so */
    if (self->joined == MOE_MAX_RANKS) {
        close(link);
        return;
    }
    self->ranks[self->joined].link = link;
    self->ranks[self->joined++].process = process;
    if (self->stop_signal)
        kill(process, self->stop_signal);
}

static void handle_signal(launcher *self, int signal_number)
{
    if (signal_number == SIGTSTP) {
        signal_ranks(self, SIGSTOP);
        raise(SIGSTOP);
        signal_ranks(self, SIGCONT);
    } else if (signal_number != SIGCHLD) {
        if (!self->stop_signal)
            self->stop_signal = signal_number;
        signal_ranks(self, signal_number);
    }
}

static moe_status supervise(launcher *self, int *exit_status)
{
    for (;;) {
        int outcome = 0;
        const pid_t ended = waitpid(self->mpirun, &outcome, WNOHANG);
        if (ended > 0) {
            *exit_status = WIFEXITED(outcome) ? WEXITSTATUS(outcome) : 128 + WTERMSIG(outcome);
            return MOE_OK;
        }
        struct pollfd sources[] = {{.fd = self->listener, .events = POLLIN},
                                   {.fd = self->signals, .events = POLLIN}};
        if (ended < 0 || (poll(sources, 2, -1) < 0 && errno != EINTR))
            return MOE_FAIL("cannot wait for the ranks: %s", strerror(errno));
        if (sources[0].revents)
            admit_rank(self);
        struct signalfd_siginfo received;
        if (sources[1].revents && read(self->signals, &received, sizeof received) == sizeof received)
            handle_signal(self, (int)received.ssi_signo);
    }
}

static bool was_asked_to_stop(int exit_status)
{
    const int signal_number = exit_status - 128;
    return signal_number == SIGINT || signal_number == SIGTERM || signal_number == SIGUSR1 ||
           signal_number == SIGHUP || signal_number == SIGPIPE;
}

/* Whether there is nothing to add to what the ranks said. Their own word counts for more than mpirun's
 * status, which can be 1 for a failure of its own, and 0 although a rank failed. */
static bool settle_status(const launcher *self, int ranks, int *exit_status)
{
    unsigned char told[MOE_MAX_RANKS];
    const ssize_t count = pread(self->endings, told, sizeof told, 0);
    if (*exit_status > MOE_BAD_INPUT)
        return was_asked_to_stop(*exit_status);
    for (ssize_t i = 0; i < count; i++) {
        if (told[i] != 0) {
            *exit_status = told[i];
            return true;
        }
    }
    if (*exit_status == 0 && count == ranks)
        return true;
    *exit_status = self->stop_signal ? 128 + self->stop_signal : MOE_FAILED;
    return self->stop_signal != 0;
}

static moe_status explain(const launcher *self, int ranks, int exit_status)
{
    const bool never_started = self->joined == 0 && !self->stop_signal;
    char log[MOE_MESSAGE_BYTES - 128];
    ssize_t length = pread(self->log, log, sizeof log, 0);
    while (length > 0 && log[length - 1] == '\n')
        length--;
    length = length < 0 ? 0 : length;
    if (never_started)
        return MOE_FAIL("cannot start %d ranks: %.*s", ranks, (int)length, log);

    const int signal_number = exit_status - 128;
    if (length > 0)
        fprintf(stderr, "%.*s\n", (int)length, log);
    if (signal_number > 0 && signal_number < NSIG)
        fprintf(stderr, "moerig: a rank was killed by signal %d (%s)%s\n", signal_number,
                strsignal(signal_number), signal_number == SIGKILL ? "; the host may be out of memory" : "");
    else
        fprintf(stderr, "moerig: mpirun or a rank failed unexpectedly, after %d of %d ranks had started\n",
                self->joined, ranks);
    return MOE_OK;
}

moe_status moe_launch(int ranks, char *const *argv, int *exit_status)
{
    if (ranks < 1 || ranks > MOE_MAX_RANKS)
        return MOE_REFUSE("--ranks is %d, but must be from 1 to %d", ranks, MOE_MAX_RANKS);
    launcher self = {.listener = -1};
    moe_status status = prepare(&self, argv);
    if (status == MOE_OK)
        status = start_mpirun(&self, ranks);
    if (status == MOE_OK)
        status = supervise(&self, exit_status);
    if (status == MOE_OK && !settle_status(&self, ranks, exit_status))
        status = explain(&self, ranks, *exit_status);

    for (int i = 0; i < self.joined; i++)
        close(self.ranks[i].link);
    const int files[] = {self.listener, self.signals, self.arguments, self.endings, self.log};
    for (size_t i = 0; i < sizeof files / sizeof *files; i++)
        if (files[i] >= 0)
            close(files[i]);
    sigprocmask(SIG_SETMASK, &self.old_mask, NULL);
    return status;
}
