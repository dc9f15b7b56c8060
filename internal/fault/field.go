package fault

import "errors"

type fieldError struct {
	error
	field string
}

func (e fieldError) Unwrap() error { return e.error }

// At names the parameter that err is about, so that a form can show it there. The name stays in this process, and
// replaces an earlier one. Nil stays nil.
func At(field string, err error) error {
	if err == nil {
		return nil
	}
	return fieldError{err, field}
}

// FieldOf returns the parameter that At has named, or "".
func FieldOf(err error) string {
	at, _ := errors.AsType[fieldError](err)
	return at.field
}
