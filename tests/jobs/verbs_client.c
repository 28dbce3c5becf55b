/* Sends messages over reliable connections. Like RCCL, it finds libibverbs by dlopen and dlvsym, unless LINKED. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <time.h>
#include <unistd.h>

#ifdef LINKED
#define VERB(name) (name)
#else
#define VERB(name) ((__typeof__(&name))dlvsym(dlopen("libibverbs.so.1", RTLD_NOW), #name, "IBVERBS_1.1"))
#endif
#define SIZE 256
#define IPV4_GID 1

static struct end {
  struct ibv_qp *pair;
  struct ibv_cq *sent, *received;
  struct ibv_mr *memory;
  char outgoing[SIZE], incoming[SIZE];
} ends[64];
static int count;

static int expect_message(struct end *end) {
  struct ibv_sge place = {(uintptr_t)end->incoming, SIZE, end->memory->lkey};
  struct ibv_recv_wr request = {.sg_list = &place, .num_sge = 1}, *bad;
  return ibv_post_recv(end->pair, &request, &bad);
}

/* The status of the next completion, or -1 if none comes in time. */
static int await(struct ibv_cq *queue, int milliseconds) {
  struct ibv_wc done;
  for (; milliseconds > 0; milliseconds -= 2, usleep(2000))
    if (ibv_poll_cq(queue, 1, &done)) return done.status;
  return -1;
}

/* Returns the new end's index, or -1. */
int create(const char *name) {
  struct ibv_device **device = VERB(ibv_get_device_list)(NULL);
  while (*device && strcmp((*device)->name, name)) device++;
  struct ibv_context *context = *device ? VERB(ibv_open_device)(*device) : NULL;
  if (!context) return -1;
  struct ibv_pd *domain = VERB(ibv_alloc_pd)(context);
  struct end *end = ends + count;
  end->memory = VERB(ibv_reg_mr)(domain, end, sizeof *end, IBV_ACCESS_LOCAL_WRITE);
  end->sent = VERB(ibv_create_cq)(context, 8, NULL, NULL, 0);
  end->received = VERB(ibv_create_cq)(context, 8, NULL, NULL, 0);
  struct ibv_qp_init_attr shape = {NULL, end->sent, end->received, NULL, {4, 4, 1, 1}, IBV_QPT_RC, 1};
  struct ibv_qp_attr start = {.qp_state = IBV_QPS_INIT, .port_num = 1};
  int given = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
  end->pair = VERB(ibv_create_qp)(domain, &shape);
  return end->pair && !VERB(ibv_modify_qp)(end->pair, &start, given) && !expect_message(end) ? count++ : -1;
}

int number(int index) { return ends[index].pair->qp_num; }

/* Returns an errno. */
int join(int index, const char *address, int its_number) {
  struct ibv_qp_attr next = {
      .qp_state = IBV_QPS_RTR, .path_mtu = IBV_MTU_1024, .dest_qp_num = its_number, .min_rnr_timer = 12,
      .ah_attr = {.is_global = 1, .port_num = 1, .grh = {.sgid_index = IPV4_GID, .hop_limit = 8}},
      .timeout = 17, .retry_cnt = 6, .rnr_retry = 7}; /* To Soft-RoCE, 7 retries mean no limit. */
  next.ah_attr.grh.dgid.raw[10] = next.ah_attr.grh.dgid.raw[11] = 0xff;
  inet_pton(AF_INET, address, next.ah_attr.grh.dgid.raw + 12);
  int path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
  int retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC;
  int error = VERB(ibv_modify_qp)(ends[index].pair, &next, IBV_QP_STATE | path);
  next.qp_state = IBV_QPS_RTS;
  return error ? error : VERB(ibv_modify_qp)(ends[index].pair, &next, IBV_QP_STATE | retries);
}

int put(int index, const char *data, int size, int milliseconds) {
  struct end *end = ends + index;
  memcpy(end->outgoing, data, size);
  struct ibv_sge place = {(uintptr_t)end->outgoing, SIZE, end->memory->lkey};
  struct ibv_send_wr request = {.sg_list = &place, .num_sge = 1, .opcode = IBV_WR_SEND}, *bad;
  return ibv_post_send(end->pair, &request, &bad) ? -2 : await(end->sent, milliseconds);
}

int take(int index, char *data, int size, int milliseconds) {
  int status = await(ends[index].received, milliseconds);
  if (!status) memcpy(data, ends[index].incoming, size), expect_message(ends + index);
  return status;
}

int destroy(int index) { return VERB(ibv_destroy_qp)(ends[index].pair); }
