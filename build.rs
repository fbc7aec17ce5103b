//! `sqlx::migrate!` embeds the migrations, but cannot tell Cargo to notice a new one.

fn main() {
    println!("cargo::rerun-if-changed=migrations");
}
