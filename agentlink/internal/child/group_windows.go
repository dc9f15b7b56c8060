package child

import (
	"cmp"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/windows"
)

const batchVariable = "AGENTLINK_BATCH_LINE"

// Group is a process and all that it starts: a job object, which ends them when
// its handle is closed, and so also when agentlink is killed.
type Group struct {
	job    windows.Handle
	closed sync.Once
}

// Start starts cmd in a group of its own.
func Start(cmd *exec.Cmd) (*Group, error) {
	// Suspended, it can start nothing before it is in the job. In its own console group, it gets no Ctrl-C of ours.
	cmd.SysProcAttr = &syscall.SysProcAttr{CreationFlags: windows.CREATE_SUSPENDED | windows.CREATE_NEW_PROCESS_GROUP}
	cmd.Err = cmp.Or(cmd.Err, wrapBatchFile(cmd)) // Start reports it, and closes the pipes
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	g := &Group{}
	var assignErr error
	err := cmd.Process.WithHandle(func(process uintptr) { assignErr = g.assignToJob(windows.Handle(process)) })
	if err := cmp.Or(err, assignErr); err != nil {
		return nil, g.killAfterFailure(cmd, err)
	}
	if err := resume(uint32(cmd.Process.Pid)); err != nil {
		return nil, g.killAfterFailure(cmd, err)
	}
	return g, nil
}

// wrapBatchFile names cmd.exe itself. Windows would run it anyway, with quoting
// under which an argument such as a&b is a second command.
func wrapBatchFile(cmd *exec.Cmd) error {
	found, err := exec.LookPath(cmd.Path)
	if err != nil {
		return err
	}
	script, err := filepath.Abs(found) // which also drops the dots and spaces that may end a name
	if extension := strings.ToLower(filepath.Ext(script)); err != nil || extension != ".cmd" && extension != ".bat" {
		return err
	}
	line, err := batchLine(script, cmd.Args[1:])
	if err != nil {
		return err
	}
	system, err := windows.GetSystemDirectory()
	cmd.Path = filepath.Join(system, "cmd.exe")
	cmd.Env = append(cmd.Environ(), batchVariable+"="+line)
	cmd.SysProcAttr.CmdLine = `cmd.exe /d /e:on /v:off /s /c "%` + batchVariable + `%"`
	return err
}

func (g *Group) assignToJob(process windows.Handle) (err error) {
	if g.job, err = windows.CreateJobObject(nil, nil); err != nil {
		return err
	}
	limits := new(windows.JOBOBJECT_EXTENDED_LIMIT_INFORMATION)
	limits.BasicLimitInformation.LimitFlags = windows.JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
	// The call takes a bare address, so the limits must be where they cannot move.
	var pinner runtime.Pinner
	pinner.Pin(limits)
	defer pinner.Unpin()
	address := uintptr(unsafe.Pointer(limits)) //nolint:gosec // pinned
	size := uint32(unsafe.Sizeof(*limits))
	_, err = windows.SetInformationJobObject(g.job, windows.JobObjectExtendedLimitInformation, address, size)
	if err != nil {
		return err
	}
	return windows.AssignProcessToJobObject(g.job, process)
}

// resume looks for the process's thread, whose handle os/exec does not keep.
func resume(pid uint32) error {
	snapshot, err := windows.CreateToolhelp32Snapshot(windows.TH32CS_SNAPTHREAD, 0)
	if err != nil {
		return err
	}
	defer windows.CloseHandle(snapshot)
	entry := windows.ThreadEntry32{Size: uint32(unsafe.Sizeof(windows.ThreadEntry32{}))}
	for err = windows.Thread32First(snapshot, &entry); err == nil; err = windows.Thread32Next(snapshot, &entry) {
		if entry.OwnerProcessID != pid {
			continue
		}
		thread, err := windows.OpenThread(windows.THREAD_SUSPEND_RESUME, false, entry.ThreadID)
		if err != nil {
			return err
		}
		_, err = windows.ResumeThread(thread)
		return errors.Join(err, windows.CloseHandle(thread))
	}
	return err
}

func (g *Group) killAfterFailure(cmd *exec.Cmd, cause error) error {
	g.Kill()
	_ = cmd.Process.Kill() // the job may have ended it
	_ = cmd.Wait()
	return fmt.Errorf("cannot put its process in a job object: %w", cause)
}

// Interrupt does nothing: Windows has no signal that asks a process to end.
func (g *Group) Interrupt() {}

// Kill ends what is left of the group. It must be called at least once.
func (g *Group) Kill() { g.closed.Do(func() { _ = windows.CloseHandle(g.job) }) }
