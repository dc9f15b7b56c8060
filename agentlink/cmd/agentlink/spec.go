package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/spf13/pflag"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/agentlink/internal/service"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/home"
)

// linkVariables decide how the broker is reached, so a service needs them as much as the shell did.
var linkVariables = []string{
	"HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy", "NO_PROXY", "no_proxy", "SSL_CERT_FILE", "SSL_CERT_DIR",
}

// accountVariables say who a process is, which a service learns from its manager, and must not from sudo.
var accountVariables = []string{"HOME", "USER", "LOGNAME", "USERNAME", "USERPROFILE", "APPDATA", "LOCALAPPDATA"}

// serviceCommandLine repeats the flags that were set, by the command line or by variables.
func serviceCommandLine(stateDir string, runFlags []*pflag.Flag, args []string) ([]string, error) {
	program, err := executablePath()
	if err != nil {
		return nil, err
	}
	line := []string{program, "service", "run", "--state-dir=" + stateDir}
	for _, flag := range runFlags {
		if !flag.Changed {
			continue
		}
		values := []string{flag.Value.String()}
		if list, ok := flag.Value.(pflag.SliceValue); ok {
			values = list.GetSlice()
		}
		for _, value := range values {
			if flag.Name == "share" || flag.Name == "mcp-config" && value != "" {
				if value, err = filepath.Abs(home.Expand(value)); err != nil {
					return nil, err
				}
			}
			line = append(line, "--"+flag.Name+"="+value)
		}
	}
	if len(args) > 0 {
		line = append(append(line, "--"), args...)
	}
	if text := strings.Join(line, " "); !utf8.ValidString(text) || cliutil.Printable(text) != text {
		return nil, errors.New("a service's paths and arguments must be UTF-8 text without control characters")
	}
	return line, nil
}

// executablePath prefers the name that was typed to the file behind it, since a link outlasts an upgrade.
func executablePath() (string, error) {
	path, err := os.Executable()
	if err != nil {
		return "", err
	}
	if strings.Contains(filepath.ToSlash(path), "/go-build") {
		return "", errors.New(`the program that "go run" builds does not last; install agentlink first`)
	}
	typed, _ := exec.LookPath(os.Args[0]) // a failure shows below
	typedInfo, typedErr := os.Stat(typed) //nolint:gosec // our own name
	if info, err := os.Stat(path); err == nil && typedErr == nil && os.SameFile(info, typedInfo) {
		return filepath.Abs(typed)
	}
	return path, nil
}

func captureSettings(config agentlink.Config, asked []string) (settings service.Settings, err error) {
	for _, name := range asked {
		if _, set := os.LookupEnv(name); !set {
			name, _, _ = strings.Cut(name, "=") // what follows may be a key
			return settings, fmt.Errorf("--keep-env takes names of variables that are set; export %s first", name)
		}
	}
	names := slices.Concat(linkVariables, asked)
	for _, server := range config.Servers {
		names = append(names, server.Uses...)
	}
	folders := slices.DeleteFunc(filepath.SplitList(os.Getenv("PATH")), func(dir string) bool {
		return !filepath.IsAbs(dir)
	})
	settings.Env = map[string]string{}
	for _, name := range names {
		capitals := strings.ToUpper(name)
		if value, set := os.LookupEnv(name); set && capitals != "PATH" && !slices.Contains(accountVariables, capitals) {
			settings.Env[name] = value
		}
	}
	settings.Env["PATH"] = strings.Join(folders, string(filepath.ListSeparator))
	settings.Dir, err = os.Getwd()
	return settings, err
}
