//! Putting the simulator where the kernel is, for a process that preloads nothing of ours: a seccomp filter turns the
//! driver's requests into a signal, whose handler answers them. So it lies beneath every hook of the C library.

use std::ffi::{c_int, c_void};
use std::path::Path;
use std::sync::Once;
use std::{io, mem, ptr};

use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter};

use crate::abi::uvm;
use crate::kernel;

/// From now on this process's requests go to the driver that is described in `folder`.
pub fn install(folder: &Path) -> io::Result<()> {
    static INSTALLED: Once = Once::new();
    kernel::load(folder)?;
    INSTALLED.call_once(|| {
        let mut program = filter();
        let program = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
        // SAFETY: the handler has the type that SA_SIGINFO asks for, and the kernel copies the filter.
        unsafe {
            let action = libc::sigaction {
                sa_sigaction: answer as *const () as usize,
                sa_flags: libc::SA_SIGINFO | libc::SA_NODEFER,
                ..mem::zeroed()
            };
            libc::sigaction(libc::SIGSYS, &action, ptr::null_mut());
            libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
            libc::syscall(
                libc::SYS_seccomp,
                libc::SECCOMP_SET_MODE_FILTER,
                libc::SECCOMP_FILTER_FLAG_TSYNC,
                &program,
            );
        }
    });
    Ok(())
}

fn filter() -> Vec<sock_filter> {
    let step = |code: u32, k: u32, jt: usize, jf: usize| sock_filter {
        code: code as u16,
        jt: jt as u8,
        jf: jf as u8,
        k,
    };
    let load = |offset: usize| step(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0, 0);
    let jump_if =
        |value: u32, equal: usize, other: usize| step(BPF_JMP | BPF_JEQ | BPF_K, value, equal, other);
    let others = uvm::ALL.len();
    let mut program = vec![
        load(mem::offset_of!(libc::seccomp_data, nr)),
        jump_if(libc::SYS_ioctl as u32, 0, others + 3),
        load(mem::offset_of!(libc::seccomp_data, args) + 8),
    ];
    program.extend(uvm::ALL.iter().enumerate().map(|(at, request)| jump_if(*request, others - at + 2, 0)));
    program.extend([
        step(BPF_ALU | BPF_AND | BPF_K, 0xff00, 0, 0),
        jump_if(u32::from(b'F') << 8, 1, 0),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0, 0),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_TRAP, 0, 0),
    ]);
    program
}

/// It interrupts nothing but the system call itself, so it may do what any function may.
extern "C" fn answer(_: c_int, _: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes the thread's registers, which hold the arguments of an `ioctl`.
    unsafe {
        let machine = &mut (*context.cast::<libc::ucontext_t>()).uc_mcontext;
        #[cfg(target_arch = "x86_64")]
        let (registers, [arguments @ .., result]) = (
            &mut machine.gregs,
            [libc::REG_RDI, libc::REG_RSI, libc::REG_RDX, libc::REG_RAX].map(|at| at as usize),
        );
        #[cfg(target_arch = "aarch64")]
        let (registers, [arguments @ .., result]) = (&mut machine.regs, [0, 1, 2, 0]);
        let [descriptor, request, params] = arguments.map(|at| registers[at] as usize);
        let params = ptr::with_exposed_provenance_mut(params);
        let is_known =
            kernel::with(|kernel| kernel.ioctl(descriptor as c_int, request as _, params)) == Some(true);
        registers[result] = if is_known { 0 } else { -libc::EINVAL as isize as _ };
    }
}
