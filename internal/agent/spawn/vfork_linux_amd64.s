#include "go_asm.h"
#include "textflag.h"

#define SYS_clone 56
#define SYS_exit_group 231

// func vfork(flags uintptr, calls *call, child *atomic.Int32) int
TEXT ·vfork(SB), NOSPLIT, $0-32
	CALL	runtime·entersyscall(SB)
	MOVQ	flags+0(FP), DI
	MOVQ	calls+8(FP), BX
	XORL	SI, SI
	MOVQ	child+16(FP), DX
	XORL	R10, R10
	XORL	R8, R8
	MOVL	$SYS_clone, AX
	SYSCALL
	TESTQ	AX, AX
	JZ	play
	MOVQ	AX, ret+24(FP)
	CALL	runtime·exitsyscall(SB)
	RET

	// The child. It shares the parent's stack, and so never touches it.
play:
	MOVQ	call_number(BX), AX
	MOVQ	(call_args+0)(BX), DI
	MOVQ	(call_args+8)(BX), SI
	MOVQ	(call_args+16)(BX), DX
	MOVQ	(call_args+24)(BX), R10
	MOVQ	(call_args+32)(BX), R8
	SYSCALL
	TESTQ	AX, AX
	JS	failed
	ADDQ	$call__size, BX
	JMP	play

failed:
	NEGQ	AX
	MOVQ	AX, call_errno(BX)

exit:
	MOVL	$127, DI
	MOVL	$SYS_exit_group, AX
	SYSCALL
	JMP	exit
