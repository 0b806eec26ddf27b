fn main() {
    // The addresses that we hand out must be our own functions, whatever else the program defines.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic-functions");
    // The library must load with nothing but the C library.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,defs");
}
