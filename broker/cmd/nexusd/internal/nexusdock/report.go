package nexusdock

// Report is what an import did, or in a dry run would do.
type Report struct {
	DryRun    bool  `json:"dry_run"`
	Recall    Tally `json:"recall"`
	Evolution Tally `json:"evolution"`
	Workflow  Tally `json:"workflow"`
	Notes     Tally `json:"notes"`
	// Kept gave way to what is here. Adjusted came in, but not quite as they were.
	Kept     []Remark `json:"kept"`
	Adjusted []Remark `json:"adjusted"`
	LeftOut  []Remark `json:"left_out"`
	// Incomplete says that the broker could not take files that may be sound.
	Incomplete bool `json:"incomplete"`
}

// Tally counts the files of one kind.
type Tally struct {
	Imported  int `json:"imported"`
	Updated   int `json:"updated"`
	Unchanged int `json:"unchanged"`
	Kept      int `json:"kept"`
}

// Remark says why something happened to a file.
type Remark struct {
	File  string `json:"file"`
	Cause string `json:"cause"`
}

func (r *Report) count(tally *Tally, outcome string, remark Remark) {
	switch outcome {
	case "imported":
		tally.Imported++
	case "updated":
		tally.Updated++
	case "unchanged":
		tally.Unchanged++
	default:
		tally.Kept++
		r.Kept = append(r.Kept, remark)
		return
	}
	if remark.Cause != "" {
		r.Adjusted = append(r.Adjusted, remark)
	}
}
