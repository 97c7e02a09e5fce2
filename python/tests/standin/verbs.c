/* A libibverbs whose fabric is the processes that share the folder STANDIN_FABRIC.
 *
 * It refuses what the kernel refuses, and a read that gets no answer fails only after the queue pair's retries.
 * Numbers in a device's folder `standin` say how it behaves. Each call of interest is a line of the file `events`. */

#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/timerfd.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#undef ibv_query_port
#undef ibv_reg_mr

enum { RECORDS = 1 << 14, FOLDER = 256, DEPTH = 256 };

/* What other processes see of a queue pair or a region. Its index is its number or key. */
struct record {
    int process, ready, peer, global, pkey_index, mtu;
    uint64_t start, end;
    char device[FOLDER];
};

static struct {
    int count;
    struct record records[RECORDS];
} *fabric;

struct queue {
    struct ibv_cq cq;
    int head, tail;
    struct { enum ibv_wc_status status; double due; } entries[DEPTH];
};

struct pair {
    struct ibv_qp qp;
    double patience;
};

struct channel {
    struct ibv_comp_channel channel;
    struct ibv_cq *cq;
};

static void *fail(int code) {
    errno = code;
    return NULL;
}

static int open_shared(const char *name, int flags) {
    char path[FOLDER];
    snprintf(path, sizeof path, "%s/%s", getenv("STANDIN_FABRIC"), name);
    return open(path, flags | O_CREAT | O_CLOEXEC, 0600);
}

__attribute__((constructor)) static void join(void) {
    int file = open_shared("records", O_RDWR);
    if (ftruncate(file, sizeof *fabric)) abort();
    fabric = mmap(NULL, sizeof *fabric, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
}

static const char *folder(struct ibv_context *context) { return context->device->ibdev_path; }

static int trait(const char *device, const char *name) {
    char path[2 * FOLDER];
    int value = 0;
    snprintf(path, sizeof path, "%s/standin/%s", device, name);
    FILE *file = fopen(path, "re");
    if (file && (fscanf(file, "%d", &value), 1)) fclose(file);
    return value;
}

static void note(struct ibv_context *context, const char *call, const char *format, ...) {
    char line[512];
    va_list values;
    int len = sprintf(line, "{\"call\": \"%s\", \"host\": \"%s\", \"device\": \"%s\", ", call,
                      strrchr(getenv("STANDIN_HOST"), '/') + 1, context->device->name);
    va_start(values, format);
    len += vsprintf(line + len, format, values);
    va_end(values);
    len += sprintf(line + len, "}\n");
    int file = open_shared("events", O_WRONLY | O_APPEND);
    if (write(file, line, len) != len) abort();
    close(file);
}

static int new_record(struct ibv_context *context) {
    int number = __sync_add_and_fetch(&fabric->count, 1);
    if (number >= RECORDS) abort();
    fabric->records[number].process = getpid();
    strcpy(fabric->records[number].device, folder(context));
    return number;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

/* Devices */

struct ibv_device **ibv_get_device_list(int *count) {
    char path[128];
    snprintf(path, sizeof path, "%s/sys/class/infiniband", getenv("STANDIN_HOST"));
    struct ibv_device **list = calloc(65, sizeof *list);
    DIR *names = opendir(path);
    *count = 0;
    for (struct dirent *entry; (entry = readdir(names));)
        if (entry->d_name[0] != '.') {
            struct ibv_device *device = list[(*count)++] = calloc(1, sizeof *device);
            sprintf(device->name, "%.60s", entry->d_name);
            sprintf(device->ibdev_path, "%s/%.60s", path, entry->d_name);
        }
    closedir(names);
    return list;
}

void ibv_free_device_list(struct ibv_device **list) { free(list); }
const char *ibv_get_device_name(struct ibv_device *device) { return device->name; }
int ibv_close_device(struct ibv_context *context) { return free(context), 0; }
int ibv_dealloc_pd(struct ibv_pd *pd) { return free(pd), 0; }
enum ibv_fork_status ibv_is_fork_initialized(void) { return IBV_FORK_UNNEEDED; }

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *limits) {
    *limits = (struct ibv_device_attr){.max_mr_size = -1, .max_sge = 30, .max_sge_rd = 30, .max_qp_rd_atom = 16,
                                       .max_qp_init_rd_atom = 16, .vendor_id = trait(folder(context), "vendor")};
    return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *into) {
    struct ibv_port_attr state = {.state = IBV_PORT_ACTIVE, .active_mtu = IBV_MTU_4096, .lid = port};
    state.flags = trait(folder(context), "grh_required") ? IBV_QPF_GRH_REQUIRED : 0;
    memcpy(into, &state, offsetof(struct ibv_port_attr, port_cap_flags2));
    return 0;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    struct ibv_pd *pd = calloc(1, sizeof *pd);
    pd->context = context;
    return pd;
}

/* Memory */

static struct ibv_mr *region(struct ibv_pd *pd, const char *way, uint64_t start, size_t len, unsigned access) {
    int relaxed = !!(access & IBV_ACCESS_RELAXED_ORDERING);
    if (relaxed && trait(folder(pd->context), "refuses_relaxed")) return fail(EINVAL);
    struct ibv_mr *mr = calloc(1, sizeof *mr);
    mr->lkey = mr->rkey = new_record(pd->context);
    fabric->records[mr->lkey].start = start;
    fabric->records[mr->lkey].end = start + len;
    note(pd->context, "register", "\"way\": \"%s\", \"bytes\": %zu, \"relaxed\": %d", way, len, relaxed);
    return mr;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *start, size_t len, uint64_t iova, unsigned access) {
    void *cuda = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    int (*kind_of)(void *) = cuda ? dlsym(cuda, "standin_kind_of") : NULL;
    /* 0 is host memory, 1 GPU memory that a NIC may use, and 2 other GPU memory. */
    int kind = kind_of ? kind_of(start) : 0;
    if (kind == 2 || (kind == 1 && !trait(folder(pd->context), "peermem"))) return fail(EFAULT);
    if (len > 1 << 20 && trait(folder(pd->context), "small_regions")) return fail(ENOMEM);
    return region(pd, kind ? "peermem" : "host", iova, len, access);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *start, size_t len, int access) {
    return access & IBV_ACCESS_OPTIONAL_RANGE ? fail(EINVAL) : ibv_reg_mr_iova2(pd, start, len, (uintptr_t)start, access);
}

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t len, uint64_t iova, int file, int access) {
    return trait(folder(pd->context), "dma_buf") ? region(pd, "dma-buf", iova, len, access) : fail(EOPNOTSUPP);
}

int ibv_dereg_mr(struct ibv_mr *mr) {
    fabric->records[mr->lkey].end = 0;
    return free(mr), 0;
}

/* Completions. The channel is a timer, which fires when the oldest one is due. */

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
    struct channel *channel = calloc(1, sizeof *channel);
    channel->channel.fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC);
    return &channel->channel;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) { return close(channel->fd), free(channel), 0; }

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int depth, void *user, struct ibv_comp_channel *channel, int vector) {
    struct queue *queue = calloc(1, sizeof *queue);
    queue->cq.context = context;
    queue->cq.channel = channel;
    return ((struct channel *)channel)->cq = &queue->cq;
}

int ibv_destroy_cq(struct ibv_cq *cq) { return free(cq), 0; }
void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count) {}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **user) {
    uint64_t count;
    *cq = ((struct channel *)channel)->cq;
    return read(channel->fd, &count, sizeof count) > 0 ? 0 : -1;
}

const char *ibv_wc_status_str(enum ibv_wc_status status) {
    return status == IBV_WC_RETRY_EXC_ERR ? "transport retry counter exceeded" : "remote access error";
}

static int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *into) {
    struct queue *queue = (struct queue *)cq;
    if (queue->head == queue->tail || queue->entries[queue->head % DEPTH].due > now()) return 0;
    into->status = queue->entries[queue->head++ % DEPTH].status;
    return 1;
}

static int req_notify_cq(struct ibv_cq *cq, int solicited) {
    struct queue *queue = (struct queue *)cq;
    double due = queue->head == queue->tail ? 0 : queue->entries[queue->head % DEPTH].due + 1e-3;
    struct itimerspec timer = {.it_value = {(time_t)due, (due - (time_t)due) * 1e9}};
    return timerfd_settime(cq->channel->fd, TFD_TIMER_ABSTIME, &timer, NULL);
}

/* Queue pairs */

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *wish) {
    if (trait(folder(pd->context), "datagrams_only") && wish->qp_type != IBV_QPT_UD) return fail(EOPNOTSUPP);
    struct pair *pair = calloc(1, sizeof *pair);
    pair->qp.context = pd->context;
    pair->qp.send_cq = wish->send_cq;
    pair->qp.qp_num = new_record(pd->context);
    return &pair->qp;
}

int ibv_destroy_qp(struct ibv_qp *qp) {
    fabric->records[qp->qp_num].ready = 0;
    return free(qp), 0;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *wish, int mask) {
    struct record *record = &fabric->records[qp->qp_num];
    struct ibv_ah_attr *path = &wish->ah_attr;
    if (mask & IBV_QP_PKEY_INDEX) record->pkey_index = wish->pkey_index;
    if (mask & IBV_QP_TIMEOUT) ((struct pair *)qp)->patience = 4.096e-6 * (1 << wish->timeout) * (wish->retry_cnt + 1);
    if (mask & IBV_QP_AV) {
        if (!path->is_global && (trait(record->device, "grh_required") || trait(record->device, "ethernet"))) return EINVAL;
        record->peer = wish->dest_qp_num;
        record->global = path->is_global;
        record->mtu = 128 << wish->path_mtu;
        record->ready = 1;
        note(qp->context, "connect",
             "\"grh\": %d, \"gid_index\": %d, \"traffic_class\": %d, \"service_level\": %d, \"pkey_index\": %d, \"mtu\": %d",
             path->is_global, path->grh.sgid_index, path->grh.traffic_class, path->sl, record->pkey_index, record->mtu);
    }
    return 0;
}

/* Network 0 carries nothing. `switch_mtu` drops larger packets, and `longest_read` stands for losses under load. */
static int arrives(struct record *ours, struct record *theirs, int len) {
    int network = trait(ours->device, "network"), longest = trait(ours->device, "longest_read");
    int switch_mtu = trait(ours->device, "switch_mtu"), packet = len < ours->mtu ? len : ours->mtu;
    return theirs->ready && network && network == trait(theirs->device, "network") && ours->global == theirs->global &&
           ours->pkey_index == theirs->pkey_index && (!switch_mtu || packet <= switch_mtu) && (!longest || len <= longest);
}

static int covers(uint32_t key, struct record *pair, uint64_t start, uint64_t len) {
    struct record *region = &fabric->records[key % RECORDS];
    return region->process == pair->process && !strcmp(region->device, pair->device) && region->start <= start &&
           start + len <= region->end;
}

static enum ibv_wc_status carry_out(struct ibv_qp *qp, struct ibv_send_wr *request) {
    struct record *ours = &fabric->records[qp->qp_num], *theirs = &fabric->records[ours->peer];
    struct iovec into[30], from = {(void *)request->wr.rdma.remote_addr, 0};
    int allowed = 1;
    for (int i = 0; i < request->num_sge; i++) {
        struct ibv_sge *run = &request->sg_list[i];
        into[i] = (struct iovec){(void *)run->addr, run->length};
        from.iov_len += run->length;
        allowed &= covers(run->lkey, ours, run->addr, run->length);
    }
    int arrived = arrives(ours, theirs, from.iov_len);
    note(qp->context, "read", "\"peer\": \"%s\", \"bytes\": %zu, \"lost\": %d", strrchr(theirs->device, '/') + 1,
         from.iov_len, !arrived);
    if (!arrived) return IBV_WC_RETRY_EXC_ERR;
    allowed = allowed && covers(request->wr.rdma.rkey, theirs, (uintptr_t)from.iov_base, from.iov_len);
    allowed = allowed && process_vm_readv(theirs->process, into, request->num_sge, &from, 1, 0) == (ssize_t)from.iov_len;
    return allowed ? IBV_WC_SUCCESS : IBV_WC_REM_ACCESS_ERR;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **refused) {
    struct queue *queue = (struct queue *)qp->send_cq;
    for (; request; request = request->next) {
        enum ibv_wc_status status = carry_out(qp, request);
        if (status || request->send_flags & IBV_SEND_SIGNALED) {
            queue->entries[queue->tail % DEPTH].status = status;
            queue->entries[queue->tail++ % DEPTH].due = now() + (status == IBV_WC_RETRY_EXC_ERR) * ((struct pair *)qp)->patience;
        }
    }
    return 0;
}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    struct ibv_context *context = calloc(1, sizeof *context);
    context->device = device;
    context->ops = (struct ibv_context_ops){.poll_cq = poll_cq, .req_notify_cq = req_notify_cq, .post_send = post_send};
    return context;
}
