package console

func decide(r *request) error {
	allow := r.PostFormValue("do") == "allow"
	call, err := r.admin.Decide(r.PostFormValue("id"), allow)
	switch {
	case !allow:
		return r.reload(err, "The call is denied, and did not run.")
	case call.ClientLeft:
		return r.reload(err, "Its client has left, so nothing ran. The identical call may run once within 15 minutes.")
	}
	return r.reload(err, "The call is allowed, and runs.")
}

func allowTool(r *request) error {
	_, err := r.admin.AllowTool(r.PostFormValue("id"))
	return r.reload(err, "The tool is allowed for an hour.")
}

func revokeAllowance(r *request) error {
	_, err := r.admin.RevokeAllowance(r.PostFormValue("id"))
	return r.reload(err, "The allowance has ended.")
}
