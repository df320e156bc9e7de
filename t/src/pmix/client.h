/* What the cases of the plain PMIx client share. */
#ifndef CLIENT_H
#define CLIENT_H

#include "../cases.h"

#include <pmix.h>

#define EXPECT(call, status) expect (call, status, #call, __FILE__, __LINE__)
#define MUST(call) EXPECT (call, PMIX_SUCCESS)

extern pmix_proc_t self;
extern uint32_t job_size;

void expect (pmix_status_t got, pmix_status_t wanted, const char *call, const char *file, int line);

void join (void);

/* A barrier, then finalize. Rank 0 prints "done". */
void leave (void);

/* The rank, for use before `join`. */
pmix_rank_t rank_from_environment (void);

pmix_proc_t peer (pmix_rank_t rank);
pmix_info_t info (const char *key, const void *value, pmix_data_type_t type);
void barrier (void);

/* Commits, or checks, `size` bytes that depend on the key and the rank. */
void commit_pattern (const char *key, size_t size);
void check_pattern (pmix_rank_t rank, const char *key, size_t size, bool without_fetching);

#endif
