//go:build linux

package main

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
)

// exception is a difference that the broker makes on purpose.
type exception struct {
	servers []string
	// difference matches a line from compare.
	difference *regexp.Regexp
	reason     string
}

var exceptions = []exception{
	{
		[]string{"typescript"},
		regexp.MustCompile(
			`^tools/list /result/tools/contact/outputSchema/properties/email/pattern: ".* became nothing$`,
		),
		"The broker removes `pattern` from the output schema of `contact`, because some clients cannot compile it.",
	},
}

// brokenByDiscover lists the servers on the old Python SDK, which never recover from a client's server/discover.
// They are the only ones that a client may fail to use directly.
var brokenByDiscover = []string{"sqlite", "python-old", "python-old-http"}

// verdict collects what the comparisons of one server and one client found.
type verdict struct {
	// unusable says that the client cannot use the server directly.
	unusable bool
	// excepted has the indexes of the exceptions that applied.
	excepted map[int]bool
	problems []string
}

func (v *verdict) add(exceptions []exception, server, where string, differences []string) {
	for _, difference := range differences {
		i := slices.IndexFunc(exceptions, func(e exception) bool {
			return slices.Contains(e.servers, server) && e.difference.MatchString(difference)
		})
		if i < 0 {
			v.problems = append(v.problems, where+": "+difference)
		} else {
			v.excepted[i] = true
		}
	}
}

// checkExceptions fails for each exception that names a server, and applied to none of its verdicts.
func checkExceptions(exceptions []exception, server string, verdicts []*verdict) (failures error) {
	for i, e := range exceptions {
		applied := slices.ContainsFunc(verdicts, func(v *verdict) bool { return v.excepted[i] })
		if slices.Contains(e.servers, server) && !applied {
			failures = errors.Join(
				failures,
				fmt.Errorf("%s no longer has the expected difference %s", server, e.difference),
			)
		}
	}
	return failures
}
