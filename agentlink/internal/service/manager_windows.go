package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"
	"unsafe"

	"golang.org/x/sys/windows"
	"golang.org/x/sys/windows/registry"
	"golang.org/x/sys/windows/svc"
	"golang.org/x/sys/windows/svc/eventlog"
	"golang.org/x/sys/windows/svc/mgr"

	"github.com/nexusd/nexusd/internal/clock"
)

// ForSystem reports whether this process installs a service of the system's. Windows has no other kind.
func ForSystem() bool { return true }

// Definitions is empty here, where a service is defined in the registry.
func Definitions() []string { return nil }

// NewManager returns the manager of this machine.
func NewManager() (Manager, error) { return controlManager{}, nil }

type controlManager struct{}

func connect() (*mgr.Mgr, error) {
	manager, err := mgr.Connect()
	if errors.Is(err, windows.ERROR_ACCESS_DENIED) {
		err = errors.New(`only an administrator may change services; open the terminal with "Run as administrator"`)
	}
	return manager, err
}

func (controlManager) Install(ctx context.Context, spec Spec) (installed Installed, err error) {
	installed = Installed{Definition: "the service " + name, Logs: "Event Viewer, Application log, source " + name}
	config := mgr.Config{
		ServiceType: windows.SERVICE_WIN32_OWN_PROCESS, StartType: mgr.StartAutomatic, ErrorControl: mgr.ErrorNormal,
		DisplayName: name, Description: description, BinaryPathName: windows.ComposeCommandLine(spec.Command),
	}
	if expanded, err := registry.ExpandString(config.BinaryPathName); err != nil || expanded != config.BinaryPathName {
		return installed, errors.New(
			"an argument holds a %VARIABLE%, which Windows would fill in; put that server in an --mcp-config file")
	}
	manager, err := connect()
	if err != nil {
		return installed, err
	}
	defer manager.Disconnect()
	if config.ServiceStartName, config.Password, err = logOnAs(spec); err != nil {
		return installed, err
	}
	if err := spec.saveSettings(); err != nil {
		return installed, err
	}
	service, err := createOrChange(ctx, manager, config, spec.Command)
	if err != nil {
		return installed, err
	}
	defer service.Close()
	_ = eventlog.InstallAsEventCreate(name, eventlog.Error|eventlog.Warning|eventlog.Info) // fails on a reinstall
	restart := []mgr.RecoveryAction{{Type: mgr.ServiceRestart, Delay: 5 * time.Second}}
	err = cmp.Or(service.SetRecoveryActions(restart, 60), service.SetRecoveryActionsOnNonCrashFailures(true))
	if err != nil {
		installed.Note = "Windows will not restart it after a failure: " + err.Error()
	}
	if err = service.Start(); errors.Is(err, windows.ERROR_SERVICE_LOGON_FAILED) {
		err = fmt.Errorf("the service could not log on as %s; repeat this with the account's password, which is "+
			"not its PIN", spec.User.Username)
	}
	return installed, err
}

// createOrChange leaves a stopped service. An earlier one is not deleted, because
// its name stays taken for as long as any program has it open.
func createOrChange(ctx context.Context, manager *mgr.Mgr, config mgr.Config, command []string) (*mgr.Service, error) {
	service, err := manager.OpenService(name)
	if errors.Is(err, windows.ERROR_SERVICE_DOES_NOT_EXIST) {
		return manager.CreateService(name, command[0], config, command[1:]...)
	} else if err != nil {
		return nil, err
	}
	line, lineErr := windows.UTF16PtrFromString(config.BinaryPathName)
	account, accountErr := windows.UTF16PtrFromString(config.ServiceStartName)
	password, passwordErr := windows.UTF16PtrFromString(config.Password)
	if err = cmp.Or(lineErr, accountErr, passwordErr, stop(ctx, service)); err == nil {
		err = windows.ChangeServiceConfig(service.Handle, config.ServiceType, config.StartType, config.ErrorControl,
			line, nil, nil, nil, account, password, nil)
	}
	if err != nil {
		return nil, errors.Join(err, service.Close())
	}
	return service, nil
}

// logOnAs lets the account run a service, and returns its name and password.
func logOnAs(spec Spec) (account, password string, err error) {
	sid, err := windows.StringToSid(spec.User.Uid)
	if err != nil {
		return "", "", err
	}
	if sid.IsWellKnown(windows.WinLocalSystemSid) {
		return "LocalSystem", "", nil
	}
	if password, err = spec.Password(); err != nil {
		return "", "", err
	}
	if err := allowServiceLogon(sid); err != nil {
		return "", "", fmt.Errorf(`cannot give %s the right "Log on as a service": %w`, spec.User.Username, err)
	}
	return spec.User.Username, password, nil
}

//nolint:gosec // x/sys has no wrappers for these calls
func allowServiceLogon(sid *windows.SID) error {
	const createAccountAndLookUpNames = 0x10 | 0x800
	api := windows.NewLazySystemDLL("advapi32.dll")
	right, err := windows.NewNTUnicodeString("SeServiceLogonRight")
	if err != nil {
		return err
	}
	var policy windows.Handle
	status, _, _ := api.NewProc("LsaOpenPolicy").Call(0,
		uintptr(unsafe.Pointer(new(windows.OBJECT_ATTRIBUTES))), createAccountAndLookUpNames,
		uintptr(unsafe.Pointer(&policy)))
	if windows.NTStatus(status) == windows.STATUS_SUCCESS {
		defer api.NewProc("LsaClose").Call(uintptr(policy))
		status, _, _ = api.NewProc("LsaAddAccountRights").Call(uintptr(policy), uintptr(unsafe.Pointer(sid)),
			uintptr(unsafe.Pointer(right)), 1)
	}
	if windows.NTStatus(status) != windows.STATUS_SUCCESS {
		return windows.NTStatus(status)
	}
	return nil
}

func (controlManager) Uninstall(ctx context.Context) error {
	manager, err := connect()
	if err != nil {
		return err
	}
	defer manager.Disconnect()
	service, err := manager.OpenService(name)
	if errors.Is(err, windows.ERROR_SERVICE_DOES_NOT_EXIST) {
		return errors.New("there is no service named " + name)
	} else if err != nil {
		return err
	}
	defer service.Close()
	if err := stop(ctx, service); err != nil {
		return err
	}
	_ = eventlog.Remove(name) // a leftover source is harmless
	return service.Delete()
}

func stop(ctx context.Context, service *mgr.Service) error {
	ctx, cancel := context.WithTimeout(ctx, stopTimeout)
	defer cancel()
	for {
		status, err := service.Query()
		if err != nil || status.State == svc.Stopped {
			return err
		}
		if status.State == svc.Running {
			_, _ = service.Control(svc.Stop) // the next query shows the outcome
		}
		if !clock.Sleep(ctx, 100*time.Millisecond) {
			return errNotStopped
		}
	}
}
