package wire

// maxOmissions bounds the names in a LeftOut.
const maxOmissions = 1000

// LeftOut is what the copy of a folder lacks.
type LeftOut struct {
	// Hidden counts the source's hidden and private entries, whose names are not shared. A folder counts as one.
	Hidden  int        `json:"hidden,omitempty"`
	Entries []Omission `json:"entries,omitempty"`
	// More counts the entries beyond those that are named.
	More int `json:"more,omitempty"`
}

// Omission is one entry that was left out. Its path is relative to the folder, with slashes.
type Omission struct {
	Path   string `json:"path"`
	Reason string `json:"reason"`
}

// Add notes an entry.
func (l *LeftOut) Add(path, reason string) {
	if len(l.Entries) >= maxOmissions {
		l.More++
		return
	}
	l.Entries = append(l.Entries, Omission{path, reason})
}

// Merge adds all of other.
func (l *LeftOut) Merge(other LeftOut) {
	l.Hidden += other.Hidden
	l.More += other.More
	for _, entry := range other.Entries {
		l.Add(entry.Path, entry.Reason)
	}
}

// IsZero reports whether nothing was left out.
func (l LeftOut) IsZero() bool { return l.Hidden == 0 && len(l.Entries) == 0 && l.More == 0 }
