fn main() {
    // The library must load with nothing but the C library.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,defs");
}
