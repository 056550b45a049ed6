//! Runs a command in an emulated machine whose kernel has what this one may lack: IPVS, SCTP and cgroup v2.
//!
//! The guest sees this machine's files through a read-only share under a writable overlay, and has no network card. It
//! is many times slower than the machine, so it shows behaviour and never speed.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};

use crate::{packages, shell};

/// Debian's kernels from 6.7 on, as the eBPF mode needs.
const KERNEL_PACKAGES: &str = r"^linux-image-6\.(1[0-9]|[7-9])\.[0-9]+\+[a-z0-9+]+-amd64$";
/// What it takes to reach the shared files; the rest is loaded from there on demand.
const EARLY_MODULES: [&str; 4] = ["virtio_pci", "9pnet_virtio", "9p", "overlay"];

#[derive(clap::Args, Debug)]
pub(crate) struct Options {
    /// The command and its arguments
    #[arg(last = true, required = true)]
    pub(crate) command: Vec<String>,
}

pub(crate) fn run(options: &Options) -> anyhow::Result<()> {
    packages::install(packages::TO_RUN.iter().chain(packages::FOR_GUEST))?;
    let kernel = Kernel::fetch()?;
    let exchange = tempfile::tempdir()?;
    fs::write(exchange.path().join("job"), job(&kernel, &std::env::current_dir()?, &options.command))?;
    let initramfs = exchange.path().join("initramfs");
    kernel.write_initramfs(&initramfs)?;

    let share = |path: &Path, tag: &str| {
        format!(
            "local,path={},mount_tag={tag},security_model=none,multidevs=remap",
            path.to_string_lossy().replace(',', ",,")
        )
    };
    let mut qemu = Command::new("qemu-system-x86_64");
    qemu.args([
        "-cpu",
        "Nehalem",
        "-smp",
        "2",
        "-m",
        "4G",
        "-nic",
        "none",
        "-no-reboot",
        "-display",
        "none",
        "-serial",
        "stdio",
    ]);
    qemu.args([
        "-virtfs",
        &(share("/".as_ref(), "machine") + ",readonly=on"),
        "-virtfs",
        &share(exchange.path(), "exchange"),
    ]);
    qemu.arg("-kernel").arg(kernel.image()).arg("-initrd").arg(&initramfs);
    shell::run(qemu.args(["-append", "console=ttyS0 loglevel=1 panic=-1 mitigations=off"]).stdin(Stdio::null()))?;

    let status =
        fs::read_to_string(exchange.path().join("status")).context("the guest ended before the command did")?;
    ensure!(status.trim() == "0", "the command failed in the guest (status {})", status.trim());
    Ok(())
}

/// The script that the guest's init runs once this machine's files are its root.
fn job(kernel: &Kernel, folder: &Path, command: &[String]) -> String {
    let quoted = |word: &str| format!("'{}'", word.replace('\'', r"'\''"));
    let variable = |name| quoted(&std::env::var(name).unwrap_or_default());
    format!(
        "mkdir -p /lib/modules && mount --bind {modules} /lib/modules\n\
         export HOME={home} PATH={path}:/usr/sbin:/sbin\n\
         cd {folder} && {command}\n",
        modules = quoted(&kernel.root.join("lib/modules").to_string_lossy()),
        home = variable("HOME"),
        path = variable("PATH"),
        folder = quoted(&folder.to_string_lossy()),
        command = command.iter().map(|word| quoted(word)).collect::<Vec<_>>().join(" "),
    )
}

/// A Debian kernel package, unpacked and never installed.
struct Kernel {
    root: PathBuf,
    version: String,
}

impl Kernel {
    fn fetch() -> anyhow::Result<Self> {
        let root = shell::root().join("target/guest-kernel");
        if !root.exists() {
            packages::unpack(&Self::newest_package()?, &root)?;
        }
        if !root.join("lib").exists() {
            std::os::unix::fs::symlink("usr/lib", root.join("lib"))?;
        }
        let modules = fs::read_dir(root.join("lib/modules"))?.next().context("the guest kernel has no modules")??;
        if !modules.path().join("modules.dep").exists() {
            shell::run(tool("depmod")?.arg("--basedir").arg(&root).arg(modules.file_name()))?;
        }
        Ok(Self { root, version: modules.file_name().to_string_lossy().into() })
    }

    fn newest_package() -> anyhow::Result<String> {
        let found = shell::output(Command::new("apt-cache").args(["search", "--names-only", KERNEL_PACKAGES]))?;
        let numbers =
            |name: &&str| name.split(['-', '.', '+']).filter_map(|part| part.parse().ok()).collect::<Vec<u32>>();
        let package = found.lines().filter_map(|line| line.split(' ').next()).max_by_key(numbers).map(String::from);
        package.context(
            "apt offers no Debian kernel from 6.7 on; the guest needs Debian 12 or later, after `apt-get update`",
        )
    }

    fn image(&self) -> PathBuf {
        self.root.join(format!("boot/vmlinuz-{}", self.version))
    }

    fn write_initramfs(&self, archive: &Path) -> anyhow::Result<()> {
        let tree = tempfile::tempdir()?;
        fs::copy(tool("busybox")?.get_program(), tree.path().join("busybox"))?;
        fs::write(tree.path().join("init"), include_str!("guest-init.sh"))?;
        fs::set_permissions(tree.path().join("init"), fs::Permissions::from_mode(0o755))?;

        let mut modprobe = tool("modprobe")?;
        modprobe.arg("--dirname").arg(&self.root).args(["--set-version", &self.version, "--show-depends", "--all"]);
        let steps = shell::output(modprobe.args(EARLY_MODULES))?;
        // Numbered, so that the guest loads each after those that it needs.
        for (order, module) in steps.lines().filter_map(|step| step.strip_prefix("insmod ")).enumerate() {
            let module = Path::new(module.trim());
            let name = format!("module-{order:02}-{}", module.file_name().unwrap_or_default().display());
            fs::copy(module, tree.path().join(name))?;
        }
        let mut pack = Command::new("sh");
        pack.args(["-c", "ls | ./busybox cpio -o -H newc"]).current_dir(tree.path());
        shell::run(pack.stdout(fs::File::create(archive)?))
    }
}

fn tool(name: &str) -> anyhow::Result<Command> {
    shell::find(name).map(Command::new).with_context(|| format!("cannot find {name}"))
}
