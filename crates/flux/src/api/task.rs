//! The task that a `task.*` callback is about.

use anyhow::Result;
use serde_json::Value;

use super::call::{c_text, checked, take_json};
use super::sys::*;

/// It is valid during its callback, and is used only then.
pub struct Task(pub(super) *mut flux_shell_task_t);

impl Task {
    pub fn info(&self) -> Result<Value> {
        // SAFETY: the task is valid, and the getter allocates its result.
        unsafe {
            take_json("flux_shell_task_get_info", |out| flux_shell_task_get_info(self.0, out))
        }
    }

    fn command(&self) -> Result<*mut flux_cmd_t> {
        // SAFETY: the task is valid, and owns its command.
        unsafe { checked!(flux_shell_task_cmd(self.0)) }
    }

    /// Has the task run this program, whatever the jobspec says.
    pub fn replace_command(&self, argv: &[String], cwd: &str) -> Result<()> {
        let command = self.command()?;
        // SAFETY: the command is valid, and the strings are copied.
        unsafe {
            for index in (0..flux_cmd_argc(command)).rev() {
                checked!(flux_cmd_argv_delete(command, index))?;
            }
            for argument in argv {
                checked!(flux_cmd_argv_append(command, c_text(argument).as_ptr()))?;
            }
            checked!(flux_cmd_setcwd(command, c_text(cwd).as_ptr())).map(drop)
        }
    }

    pub fn unset_variable(&self, name: &str) -> Result<()> {
        // SAFETY: the command is valid, and the name is only read.
        unsafe { flux_cmd_unsetenv(self.command()?, c_text(name).as_ptr()) };
        Ok(())
    }

    pub fn set_variable(&self, name: &str, value: &str) -> Result<()> {
        let (command, name, value) = (self.command()?, c_text(name), c_text(value));
        // SAFETY: the command is valid, the C strings are copied, and the format takes exactly one.
        unsafe {
            checked!(flux_cmd_setenvf(command, 1, name.as_ptr(), c"%s".as_ptr(), value.as_ptr()))
        }
        .map(drop)
    }
}
