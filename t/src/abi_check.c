/* Compiles only if our declarations of Flux's ABI agree with Flux's own. */
#define FLUX_SHELL_PLUGIN_NAME "pmix"
#include <flux/core.h>
#include <flux/shell.h>

#include "flux_abi.h"

#define SAME(name) _Static_assert (ABI_##name == FLUX_##name, #name)

SAME (NODEID_ANY);
SAME (RPC_NORESPONSE);
SAME (RPC_STREAMING);
SAME (POLLIN);
SAME (JOB_URGENCY_DEFAULT);
SAME (PLUGIN_ARG_IN);
SAME (PLUGIN_ARG_OUT);
SAME (SHELL_ERROR);
SAME (SHELL_WARN);
SAME (SHELL_NOTICE);
SAME (SHELL_DEBUG);
SAME (JOB_NOVALIDATE);
SAME (MSGTYPE_REQUEST);
SAME (MSGTYPE_RESPONSE);
SAME (O_NONBLOCK);
SAME (KVS_APPEND);

_Static_assert (sizeof (struct abi_match) == sizeof (struct flux_match)
                && offsetof (struct abi_match, matchtag) == offsetof (struct flux_match, matchtag), "match");

#define SAME_PLACE(type, member) \
    _Static_assert (offsetof (struct abi_##type, member) == offsetof (flux_##type##_t, member) \
                    && sizeof (struct abi_##type) >= sizeof (flux_##type##_t), #member)

SAME_PLACE (subprocess_ops, on_completion);
SAME_PLACE (subprocess_ops, on_stdout);
SAME_PLACE (subprocess_ops, on_stderr);
SAME_PLACE (subprocess_hooks, pre_exec);
SAME_PLACE (subprocess_hooks, pre_exec_arg);
