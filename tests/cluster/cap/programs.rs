//! Programs that use no card must run under the library as they do without it.

use std::path::{Path, PathBuf};

use anyhow::Result;
use tokio::process::Command;
use vramshare_cap::file::LIBRARY;
use vramshare_dev::host::checkout;
use vramshare_dev::{Rig, run};

async fn rig() -> Result<Rig> {
    let rig = Rig::new("570.86.15", &[1024], false).await?;
    std::fs::remove_file(rig.path("libcuda.so.1"))?;
    Ok(rig)
}

/// Builds `bystander.c` as a program, and as the two libraries that it loads.
async fn compile(rig: &Rig, flags: &[&str]) -> Result<PathBuf> {
    let source = checkout::root().join("tests/cluster/cap/bystander.c");
    for (output, own) in [
        ("libsecond.so", &["-shared", "-DSECOND"][..]),
        ("libfirst.so", &["-shared", "-DFIRST", "-L.", "-Wl,--no-as-needed", "-lsecond"]),
        ("bystander", &["-pthread"]),
    ] {
        let mut gcc = Command::new("gcc");
        gcc.current_dir(rig.path("")).args(["-Wall", "-Werror", "-fPIC", "-o", output]).arg(&source);
        run(gcc.args(flags).args(own).arg("-ldl")).await?;
    }
    Ok(rig.path("bystander"))
}

async fn check(rig: &Rig, program: &Path, arguments: &[&str]) -> Result<()> {
    for preloads in [String::new(), rig.path(LIBRARY).display().to_string()] {
        let output = rig.command(&preloads, program).args(arguments).output().await?;
        let said = String::from_utf8([output.stdout, output.stderr].concat())?;
        assert_eq!(said, format!("preloaded: {}\n", u8::from(!preloads.is_empty())));
        assert!(output.status.success());
    }
    Ok(())
}

#[tokio::test]
async fn a_shell_runs_where_there_is_no_libcuda() -> Result<()> {
    let rig = rig().await?;
    let shell = async |preloads: &str| {
        let script =
            "grep -qc vramshare_preload /proc/self/maps; echo $? $(echo a | tr a b) $(ls /proc/self/fd)";
        let output = rig.command(preloads, "bash").args(["-c", script]).output().await?;
        anyhow::Ok(String::from_utf8([output.stdout, output.stderr].concat())?)
    };
    let (plain, capped) = (shell("").await?, shell(&rig.path(LIBRARY).display().to_string()).await?);
    assert!(plain.starts_with("1 b 0 1 "), "{plain}");
    assert_eq!(capped, plain.replacen('1', "0", 1));
    Ok(())
}

#[tokio::test]
async fn lookups_errors_and_cancellation_are_as_without_the_library() -> Result<()> {
    let rig = rig().await?;
    check(&rig, &compile(&rig, &[]).await?, &[]).await
}

#[tokio::test]
async fn a_program_with_address_sanitizer_runs() -> Result<()> {
    let rig = rig().await?;
    check(&rig, &compile(&rig, &["-fsanitize=address"]).await?, &[]).await
}

#[tokio::test]
async fn the_library_needs_only_the_c_library_and_no_symbol_newer_than_glibc_2_17() -> Result<()> {
    checkout::build(false).await?;
    let said = run(Command::new("objdump").args(["-T", "-p"]).arg(checkout::preload()?)).await?;
    let needed: Vec<_> =
        said.lines().filter_map(|line| line.trim().strip_prefix("NEEDED")).map(str::trim).collect();
    assert!(needed.iter().all(|name| *name == "libc.so.6" || name.starts_with("ld-linux")), "{needed:?}");
    let versions: Vec<_> =
        said.split("GLIBC_").skip(1).map(|rest| rest.split(['.', ')', '\n']).nth(1)).collect();
    assert!(
        !versions.is_empty()
            && versions
                .iter()
                .all(|minor| minor.and_then(|it| it.parse::<u8>().ok()).is_some_and(|it| it <= 17)),
        "{said}"
    );
    Ok(())
}

#[cfg(target_arch = "x86_64")]
#[tokio::test]
async fn a_program_runs_on_glibc_2_17() -> Result<()> {
    let (mut rig, root) = (rig().await?, vramshare_dev::host::libraries::old_glibc().await?);
    let seen = rig.mount(&root, "old").join("lib64").display().to_string();
    let root = root.display();
    let flags = [
        format!("--sysroot={root}"),
        format!("-B{root}/usr/lib64"),
        format!("-L{root}/usr/lib64"),
        "-std=gnu99".into(),
        // For the kernel's headers.
        "-idirafter/usr/include".into(),
        "-idirafter/usr/include/x86_64-linux-gnu".into(),
    ];
    let program = compile(&rig, &flags.each_ref().map(String::as_str)).await?.display().to_string();
    let path = format!("{seen}:{}", rig.path("").display());
    check(&rig, Path::new(&format!("{seen}/ld-linux-x86-64.so.2")), &["--library-path", &path, &program])
        .await
}

#[tokio::test]
async fn a_program_of_a_musl_image_runs_since_musl_ignores_the_preload_file() -> Result<()> {
    let (rig, musl) = (rig().await?, vramshare_dev::host::libraries::musl().await?);
    let libraries = format!("{}-linux-musl", std::env::consts::ARCH);
    let found = ["lib", "usr/lib"].map(|folder| musl.join(folder).join(&libraries).join("libc.so"));
    std::fs::copy(
        found.iter().find(|path| path.is_file()).expect("musl has a library"),
        rig.path("libc.so"),
    )?;
    std::fs::write(
        rig.path("hello.c"),
        "int puts(const char *); int main(void) { return puts(\"hello\") < 0; }",
    )?;
    let mut gcc = Command::new("gcc");
    gcc.current_dir(rig.path("")).args([
        "-nostdlib",
        "-o",
        "hello",
        "hello.c",
        "-Wl,--dynamic-linker=/libc.so",
        "-L.",
        "-lc",
    ]);
    run(gcc.arg(musl.join("usr/lib").join(libraries).join("Scrt1.o"))).await?;
    std::fs::create_dir(rig.path("etc"))?;
    std::fs::write(rig.path("etc/ld.so.preload"), format!("/{LIBRARY}\n"))?;
    assert_eq!(run(Command::new("unshare").arg("--root").arg(rig.path("")).arg("/hello")).await?, "hello\n");
    Ok(())
}
