//! The `quantd` command.

/// glibc's keeps what each thread has ever freed, which after a few large headers is gigabytes.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    quantd::run_command_line()
}
