package mcpconfig

import (
	"fmt"
	"strings"
)

// Isolation says who shares a server's process, or its session if it has a URL.
type Isolation string

const (
	// IsolationNone has all credentials share one. So does the empty Isolation.
	IsolationNone Isolation = "none"
	// IsolationCredential gives each credential its own.
	IsolationCredential Isolation = "credential"
)

// PerCredential reports whether i is IsolationCredential, in any letter case.
func (i Isolation) PerCredential() bool {
	return strings.EqualFold(string(i), string(IsolationCredential))
}

// Check refuses an unknown value.
func (i Isolation) Check() error {
	if i == "" || i.PerCredential() || strings.EqualFold(string(i), string(IsolationNone)) {
		return nil
	}
	return fmt.Errorf(`its "isolation" must be %q or %q, not %.40q`, IsolationCredential, IsolationNone, i)
}
