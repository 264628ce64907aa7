name: joint_ce
