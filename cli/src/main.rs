fn main() -> std::process::ExitCode {
    shardwell_cli::main(std::env::args_os(), None).into()
}
