//! How the program is linked, since the system service runs it as root.

use std::fs::File;
use std::io::Read;

#[test]
fn the_program_is_position_independent() {
    // An ELF file's type follows 16 bytes of identification. One that is linked at a fixed address has type 2.
    const ET_DYN: u16 = 3;
    let mut header = [0; 18];
    File::open(env!("CARGO_BIN_EXE_gpuyard")).unwrap().read_exact(&mut header).unwrap();
    assert_eq!(u16::from_ne_bytes([header[16], header[17]]), ET_DYN);
}
