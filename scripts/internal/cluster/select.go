package main

import (
	"bytes"
	"context"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

const endToEnd = "/broker/internal/e2e/"

// shortList names the end-to-end tests of --short, one a line.
//
//go:embed short.txt
var shortList string

var (
	testFunction = regexp.MustCompile(`(?m)^func (Test\w*)\(\w+ \*testing\.T\)`)
	listedTest   = regexp.MustCompile(`(?m)^Test\w*`)
)

// part is one run of go test.
type part struct {
	title string
	// balanced is the value of testservers.BalancedVariable.
	balanced string
	args     []string
}

// tests has the names of test functions by package.
type tests map[string][]string

func selectTests(ctx context.Context, o options) (parts []part, err error) {
	top, subtests, hasSubtests := strings.Cut(o.run, "/")
	wanted, err := regexp.Compile(top)
	if err != nil {
		return nil, fmt.Errorf("-run: %w", err)
	}
	if hasSubtests {
		subtests = "/" + subtests
	}
	plain, plainErr := listTests(ctx, "", o.packages)
	all, err := listTests(ctx, "cluster", o.packages)
	if err := errors.Join(plainErr, err); err != nil {
		return nil, err
	}
	short := listedTest.FindAllString(shortList, -1)
	tagged := all.arguments(subtests, func(pkg, name string) bool {
		return wanted.MatchString(name) && !slices.Contains(plain[pkg], name)
	})
	suite := plain.arguments(subtests, func(pkg, name string) bool {
		return wanted.MatchString(name) && strings.Contains(pkg, endToEnd) && (!o.short || slices.Contains(short, name))
	})
	if tagged != nil {
		parts = append(parts, part{title: "The tests of clusters", args: append(tagged, "-tags", "cluster")})
	}
	if suite != nil {
		parts = append(parts, part{title: "The end-to-end suite behind HAProxy", balanced: "true", args: suite})
	}
	if parts == nil {
		return nil, errors.New("the arguments select no test")
	}
	return parts, nil
}

// arguments returns those with which go test runs the chosen tests, or nil for none.
func (t tests) arguments(subtests string, chosen func(pkg, name string) bool) []string {
	var packages, names []string
	for pkg, all := range t {
		for _, name := range all {
			if chosen(pkg, name) {
				packages, names = append(packages, pkg), append(names, name)
			}
		}
	}
	if names == nil {
		return nil
	}
	slices.Sort(packages)
	return append(slices.Compact(packages), "-run", "^("+strings.Join(names, "|")+")$"+subtests)
}

// listTests reads the source, since "go test -list" would have to link every package.
func listTests(ctx context.Context, tags string, packages []string) (tests, error) {
	args := []string{"list", "-find", "-tags=" + tags, "-json=ImportPath,Dir,TestGoFiles,XTestGoFiles"}
	// Without the tag, a package may have no file.
	if tags == "" {
		args = append(args, "-e")
	}
	cmd := exec.CommandContext(ctx, "go", append(args, packages...)...)
	cmd.Stderr = os.Stderr
	output, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("go list: %w", err)
	}
	found := tests{}
	for decoder := json.NewDecoder(bytes.NewReader(output)); decoder.More(); {
		var pkg struct {
			ImportPath, Dir           string
			TestGoFiles, XTestGoFiles []string
		}
		if err := decoder.Decode(&pkg); err != nil {
			return nil, err
		}
		for _, file := range slices.Concat(pkg.TestGoFiles, pkg.XTestGoFiles) {
			source, err := os.ReadFile(filepath.Join(pkg.Dir, file))
			if err != nil {
				return nil, err
			}
			for _, match := range testFunction.FindAllSubmatch(source, -1) {
				found[pkg.ImportPath] = append(found[pkg.ImportPath], string(match[1]))
			}
		}
	}
	return found, nil
}
