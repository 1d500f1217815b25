#include "go_asm.h"
#include "textflag.h"

#define SYS_clone 220
#define SYS_exit_group 94

// func vfork(flags uintptr, calls *call, child *atomic.Int32) int
TEXT ·vfork(SB), NOSPLIT, $0-32
	BL	runtime·entersyscall(SB)
	MOVD	flags+0(FP), R0
	MOVD	calls+8(FP), R9
	MOVD	ZR, R1
	MOVD	child+16(FP), R2
	MOVD	ZR, R3
	MOVD	ZR, R4
	MOVD	$SYS_clone, R8
	SVC
	CBZ	R0, play
	MOVD	R0, ret+24(FP)
	BL	runtime·exitsyscall(SB)
	RET

	// The child. It shares the parent's stack, and so never touches it.
play:
	MOVD	call_number(R9), R8
	MOVD	(call_args+0)(R9), R0
	MOVD	(call_args+8)(R9), R1
	MOVD	(call_args+16)(R9), R2
	MOVD	(call_args+24)(R9), R3
	MOVD	(call_args+32)(R9), R4
	SVC
	TBNZ	$63, R0, failed
	ADD	$call__size, R9
	B	play

failed:
	NEG	R0, R0
	MOVD	R0, call_errno(R9)

exit:
	MOVD	$127, R0
	MOVD	$SYS_exit_group, R8
	SVC
	B	exit
