/* The part of Flux's ABI that the plugin uses, all of it present in flux-core 0.77.
 *
 * The shell supplies these symbols when it loads the plugin, so building needs no Flux.
 * bindgen reads this file and the test fixture implements it. A test compiles it after
 * Flux's own headers, where any difference is an error.
 */
#ifndef FLUX_ABI_H
#define FLUX_ABI_H

#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#define ABI_NODEID_ANY 0xFFFFFFFFu
#define ABI_RPC_NORESPONSE 1
#define ABI_RPC_STREAMING 2
#define ABI_POLLIN 1
#define ABI_JOB_URGENCY_DEFAULT 16
#define ABI_JOB_NOVALIDATE 8
#define ABI_MSGTYPE_REQUEST 1
#define ABI_MSGTYPE_RESPONSE 2
#define ABI_O_NONBLOCK 4
#define ABI_KVS_APPEND 32
#define ABI_PLUGIN_ARG_IN 0
#define ABI_PLUGIN_ARG_OUT 1
#define ABI_SHELL_ERROR 3
#define ABI_SHELL_WARN 4
#define ABI_SHELL_NOTICE 5
#define ABI_SHELL_DEBUG 6

typedef struct flux_handle flux_t;
typedef struct flux_reactor flux_reactor_t;
typedef struct flux_watcher flux_watcher_t;
typedef struct flux_future flux_future_t;
typedef struct flux_msg flux_msg_t;
typedef struct flux_msg_handler flux_msg_handler_t;
typedef struct flux_plugin flux_plugin_t;
typedef struct flux_plugin_arg flux_plugin_arg_t;
typedef struct flux_shell flux_shell_t;
typedef struct shell_task flux_shell_task_t;
typedef struct flux_command flux_cmd_t;
typedef struct flux_subprocess flux_subprocess_t;
typedef struct flux_kvs_txn flux_kvs_txn_t;
typedef uint64_t flux_jobid_t;
struct taskmap;
struct json_t;

typedef int (*flux_plugin_f) (flux_plugin_t *, const char *topic, flux_plugin_arg_t *, void *);
typedef void (*flux_watcher_f) (flux_reactor_t *, flux_watcher_t *, int revents, void *);
typedef void (*flux_continuation_f) (flux_future_t *, void *);
typedef void (*flux_msg_handler_f) (flux_t *, flux_msg_handler_t *, const flux_msg_t *, void *);

typedef void (*flux_free_f) (void *);
typedef void (*subprocess_log_f) (void *, const char *, int, const char *, const char *, int,
                                  const char *, va_list);

/* Flux copies as many callbacks as its own version has, so there is room for later ones. */
struct abi_subprocess_ops {
    void (*on_completion) (flux_subprocess_t *);
    void *on_state_change, *on_channel_out;
    void (*on_stdout) (flux_subprocess_t *, const char *stream);
    void (*on_stderr) (flux_subprocess_t *, const char *stream);
    void *later[8];
};
struct abi_subprocess_hooks {
    void (*pre_exec) (flux_subprocess_t *, void *);
    void *pre_exec_arg;
    void *later[8];
};
#ifndef _FLUX_CORE_SUBPROCESS_H
typedef struct abi_subprocess_ops flux_subprocess_ops_t;
typedef struct abi_subprocess_hooks flux_subprocess_hooks_t;
#endif

struct abi_match {
    int typemask;
    uint32_t matchtag;
    const char *topic_glob;
};
#ifndef _FLUX_CORE_MESSAGE_H
#define flux_match abi_match
#endif

/* Plugins */
int flux_plugin_set_name (flux_plugin_t *, const char *name);
int flux_plugin_add_handler (flux_plugin_t *, const char *topic, flux_plugin_f, void *);
int flux_plugin_aux_set (flux_plugin_t *, const char *name, void *, flux_free_f);
const char *flux_plugin_get_conf (flux_plugin_t *);
flux_shell_t *flux_plugin_get_shell (flux_plugin_t *);
flux_plugin_arg_t *flux_plugin_arg_create (void);
void flux_plugin_arg_destroy (flux_plugin_arg_t *);
int flux_plugin_arg_get (flux_plugin_arg_t *, int flags, char **json);
int flux_plugin_arg_set (flux_plugin_arg_t *, int flags, const char *json);
int flux_plugin_arg_pack (flux_plugin_arg_t *, int flags, const char *format, ...);

/* Jansson, which Flux links. Flux's own functions make no string that is not UTF-8. */
struct json_t *json_stringn_nocheck (const char *bytes, size_t length);

/* The shell */
flux_t *flux_shell_get_flux (flux_shell_t *);
int flux_shell_getopt (flux_shell_t *, const char *name, char **json);
int flux_shell_setopt (flux_shell_t *, const char *name, const char *json);
int flux_shell_get_info (flux_shell_t *, char **json);
int flux_shell_get_rank_info (flux_shell_t *, int shell_rank, char **json);
int flux_shell_get_environ (flux_shell_t *, char **json);
int flux_shell_get_hwloc_xml (flux_shell_t *, const char **xml);
const struct taskmap *flux_shell_get_taskmap (flux_shell_t *);
char *taskmap_encode (const struct taskmap *, int flags);
int flux_shell_add_completion_ref (flux_shell_t *, const char *format, ...);
int flux_shell_remove_completion_ref (flux_shell_t *, const char *format, ...);
void flux_shell_killall (flux_shell_t *, int signal);
int flux_shell_service_register (flux_shell_t *, const char *method, flux_msg_handler_f, void *);
int flux_shell_add_event_handler (flux_shell_t *, const char *topic, flux_msg_handler_f, void *);
int flux_shell_plugstack_call (flux_shell_t *, const char *topic, flux_plugin_arg_t *);
void flux_shell_log (const char *component, int level, const char *file, int line,
                     const char *format, ...);
void flux_shell_fatal (const char *component, const char *file, int line, int errnum,
                       int exit_code, const char *format, ...);

/* Tasks */
flux_shell_task_t *flux_shell_current_task (flux_shell_t *);
int flux_shell_task_get_info (flux_shell_task_t *, char **json);
flux_cmd_t *flux_shell_task_cmd (flux_shell_task_t *);
int flux_cmd_setenvf (flux_cmd_t *, int overwrite, const char *name, const char *format, ...);
void flux_cmd_unsetenv (flux_cmd_t *, const char *name);
int flux_cmd_argc (const flux_cmd_t *);
int flux_cmd_argv_append (flux_cmd_t *, const char *argument);
int flux_cmd_argv_delete (flux_cmd_t *, int index);
int flux_cmd_setcwd (flux_cmd_t *, const char *directory);

/* Other processes */
flux_cmd_t *flux_cmd_create (int argc, char *argv[], char **environment);
void flux_cmd_destroy (flux_cmd_t *);
flux_subprocess_t *flux_local_exec_ex (flux_reactor_t *, int flags, const flux_cmd_t *,
                                       const flux_subprocess_ops_t *,
                                       const flux_subprocess_hooks_t *, subprocess_log_f, void *);
int flux_subprocess_close (flux_subprocess_t *, const char *stream);
int flux_subprocess_read (flux_subprocess_t *, const char *stream, const char **bytes);
int flux_subprocess_read_line (flux_subprocess_t *, const char *stream, const char **bytes);
int flux_subprocess_status (flux_subprocess_t *);
pid_t flux_subprocess_pid (flux_subprocess_t *);
int flux_subprocess_aux_set (flux_subprocess_t *, const char *name, void *, flux_free_f);
void *flux_subprocess_aux_get (flux_subprocess_t *, const char *name);
void flux_subprocess_destroy (flux_subprocess_t *);

/* The job's KVS namespace */
flux_kvs_txn_t *flux_kvs_txn_create (void);
int flux_kvs_txn_put (flux_kvs_txn_t *, int flags, const char *key, const char *value);
void flux_kvs_txn_destroy (flux_kvs_txn_t *);
flux_future_t *flux_kvs_commit (flux_t *, const char *name_of_namespace, int flags, flux_kvs_txn_t *);

/* The reactor */
flux_reactor_t *flux_get_reactor (flux_t *);
flux_watcher_t *flux_fd_watcher_create (flux_reactor_t *, int fd, int events,
                                        flux_watcher_f, void *);
flux_watcher_t *flux_timer_watcher_create (flux_reactor_t *, double after, double repeat,
                                           flux_watcher_f, void *);
void flux_timer_watcher_reset (flux_watcher_t *, double after, double repeat);
flux_watcher_t *flux_signal_watcher_create (flux_reactor_t *, int signal, flux_watcher_f, void *);
void flux_watcher_start (flux_watcher_t *);
void flux_watcher_stop (flux_watcher_t *);
void flux_watcher_destroy (flux_watcher_t *);

/* The broker. From here on, the functions are also those of the command, which loads libflux-core. */
flux_t *flux_open (const char *uri, int flags);
int flux_get_rank (flux_t *, uint32_t *rank);
const char *flux_attr_get (flux_t *, const char *name);
flux_future_t *flux_rpc_raw (flux_t *, const char *topic, const void *data, size_t size,
                             uint32_t node, int flags);
int flux_rpc_get (flux_future_t *, const char **json);
int flux_rpc_get_raw (flux_future_t *, const void **data, size_t *size);
uint32_t flux_rpc_get_matchtag (flux_future_t *);
flux_msg_t *flux_request_encode_raw (const char *topic, const void *data, size_t size);
int flux_response_decode_raw (const flux_msg_t *, const char **topic, const void **data, size_t *size);
int flux_msg_set_nodeid (flux_msg_t *, uint32_t node);
int flux_send (flux_t *, const flux_msg_t *, int flags);
flux_msg_t *flux_recv (flux_t *, struct flux_match, int flags);
int flux_msg_authorize (const flux_msg_t *, uint32_t user);
int flux_msg_get_payload (const flux_msg_t *, const void **data, size_t *size);
const flux_msg_t *flux_msg_incref (const flux_msg_t *);
void flux_msg_decref (const flux_msg_t *);
int flux_respond (flux_t *, const flux_msg_t *request, const char *json);
int flux_respond_raw (flux_t *, const flux_msg_t *request, const void *data, int size);
int flux_future_then (flux_future_t *, double timeout, flux_continuation_f, void *);
int flux_future_wait_for (flux_future_t *, double timeout);
const char *flux_future_error_string (flux_future_t *);
void flux_future_reset (flux_future_t *);
void flux_future_destroy (flux_future_t *);

/* Jobs */
int flux_job_id_parse (const char *text, flux_jobid_t *);
int flux_job_id_encode (flux_jobid_t, const char *type, char *buffer, size_t size);
flux_future_t *flux_job_submit (flux_t *, const char *jobspec, int urgency, int flags);
int flux_job_submit_get_id (flux_future_t *, flux_jobid_t *);

#endif
