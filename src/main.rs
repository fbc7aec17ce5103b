//! The `quantd` command.

fn main() -> std::process::ExitCode {
    quantd::run_command_line()
}
